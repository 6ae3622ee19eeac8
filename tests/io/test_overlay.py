from itertools import combinations

import numpy as np

from nnunet_mamba.io.overlay import label_colour, overlay


def test_sixteen_organs_are_far_apart_in_colour_and_a_hundred_all_differ():
    colours = np.array([label_colour(label) for label in range(1, 17)])
    assert min(np.linalg.norm(a - b) for a, b in combinations(colours, 2)) > 50
    assert len({label_colour(label) for label in range(1, 101)}) == 100


def test_without_an_image_labels_are_solid_on_black():
    labels = np.zeros((6, 8), np.uint16)
    labels[1:5, 1:5] = 300
    picture = overlay(labels)
    assert (picture.shape, picture.dtype) == ((6, 8, 3), np.uint8)
    assert (picture[labels == 0] == 0).all()
    assert (picture[labels == 300] == label_colour(300)).all()


def test_on_an_image_the_outline_is_solid_and_the_inside_shows_the_image():
    labels = np.zeros((20, 20), np.uint8)
    labels[5:15, 5:15] = 2
    picture = overlay(labels, np.tile(np.arange(20) * 100 - 1000, (20, 1))).astype(int)
    assert picture[0, 0].tolist() == [0, 0, 0]
    assert picture[0, -1].tolist() == [255, 255, 255]
    assert tuple(picture[5, 8]) == label_colour(2)
    assert (picture[10, 12] > picture[10, 7]).all()


def test_a_blank_or_undefined_image_is_black():
    labels = np.zeros((4, 4), np.uint8)
    assert not overlay(labels, np.full((4, 4), 7)).any()
    assert not overlay(labels, np.full((4, 4), np.nan)).any()
