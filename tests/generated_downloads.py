"""Synthetic scans in the layouts of the public downloads, written without the code under test."""

import itertools
import shutil

import h5py
import nibabel
import numpy as np
from PIL import Image

# By BTCV id: centre and radius, as fractions of an LAS volume's (x, y, z).
ABDOMEN = {
    6: (0.32, 0.55, 0.75, 0.16),
    1: (0.74, 0.40, 0.75, 0.08),
    2: (0.34, 0.34, 0.45, 0.07),
    3: (0.66, 0.34, 0.45, 0.08),
    4: (0.40, 0.72, 0.55, 0.05),
    5: (0.54, 0.50, 0.88, 0.04),
    7: (0.64, 0.64, 0.70, 0.10),
    8: (0.54, 0.42, 0.60, 0.04),
    9: (0.44, 0.44, 0.40, 0.04),
    10: (0.46, 0.58, 0.35, 0.04),
    11: (0.56, 0.54, 0.45, 0.06),
    12: (0.42, 0.30, 0.65, 0.04),
    13: (0.60, 0.30, 0.68, 0.04),
}
TRANSUNET_IDS = np.array([0, 7, 4, 3, 2, 0, 5, 8, 1, 0, 0, 6, 0, 0], np.uint8)  # indexed by BTCV id
UW_CLASSES = ("large_bowel", "small_bowel", "stomach")


def phantom(shape, organs=13, seed=0, noise=15):
    """A noisy CT-like body and its labels, as (x, y, z) arrays."""
    z, y, x = np.ogrid[tuple(slice(0, 1, size * 1j) for size in shape[::-1])]
    labels = np.zeros(shape[::-1], np.uint8)
    for value, (cx, cy, cz, radius) in ABDOMEN.items():
        for index in np.flatnonzero((abs(z - cz) < 2.5 * radius) & (value <= organs)):
            labels[index][((x - cx) ** 2 + (y - cy) ** 2 + ((z[index] - cz) / 2.5) ** 2)[0] < radius**2] = value
    body = ((x - 0.5) / 0.45) ** 2 + ((y - 0.5) / 0.35) ** 2 < 1
    image = np.where(body, np.int16(-60), np.int16(-1000)) + labels * np.int16(20)
    if noise:
        image += np.random.default_rng(seed).integers(-2 * noise, 2 * noise, image.shape, np.int16)
    return image.T, labels.T


def save_nifti(path, array, scales=(-0.8, 0.8, 3.0), origin=(0, 0, 0)):
    """`scales` is the diagonal of the RAS affine, so the default is LAS."""
    path.parent.mkdir(parents=True, exist_ok=True)
    nibabel.save(nibabel.Nifti1Image(array, nibabel.affines.from_matvec(np.diag(scales), origin)), path)


def save_arrays(path, compress=True, **arrays):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".npz":
        (np.savez_compressed if compress else np.savez)(path, **arrays)
        return
    with h5py.File(path, "w") as file:
        for key, array in arrays.items():
            file.create_dataset(key, data=array, compression="lzf" if compress else None)


def write_acdc(root, patients, shape=(24, 20, 6), ending=".nii.gz"):
    for patient, frame in itertools.product(patients, (1, 12)):
        name = f"patient{patient:03d}"
        folder = root / "database" / ("training" if patient <= 100 else "testing") / name
        for suffix, array in zip(("", "_gt"), phantom(shape, 3, patient + frame), strict=True):
            save_nifti(folder / f"{name}_frame{frame:02d}{suffix}{ending}", array, (-1.5, -1.5, 10))
        (folder / "Info.cfg").write_text("ED: 1\nES: 12\nGroup: DCM\n")
    return root


def write_btcv(root, patients, shape=(32, 28, 12)):
    for patient in patients:
        for kind, array in zip(("img", "label"), phantom(shape, seed=patient), strict=True):
            save_nifti(root / "RawData/Training" / kind / f"{kind}{patient:04d}.nii.gz", array)
    return root


def write_synapse_arrays(root, patient, image, labels, *, as_volume, cascade=False, compress=True):
    """What TransUNet's or CASCADE's preprocessing makes of a raw scan."""
    image = (np.clip(image, -125, 275) + 125) / (np.float64 if cascade else np.float32)(400)
    if not cascade:
        image, labels = np.round(image * 255)[:, ::-1] / 255, TRANSUNET_IDS[labels][:, ::-1]
    image, labels = (np.moveaxis(array, 2, 0).astype(image.dtype, "C") for array in (image, labels))
    new = "_new" if cascade else ""
    if as_volume:
        save_arrays(root / f"test_vol_h5{new}/case{patient:04d}.npy.h5", compress, image=image, label=labels)
        return root
    for index, (plane, mask) in enumerate(zip(image, labels, strict=True)):
        save_arrays(root / f"train_npz{new}/case{patient:04d}_slice{index:03d}.npz", compress, image=plane, label=mask)
    return root


def write_word(root, parts, shape=(32, 28, 12)):
    """`parts` maps Tr, Val and Ts to case numbers."""
    for part, patients in parts.items():
        for patient in patients:
            image, labels = phantom(shape, seed=patient)
            labels[:2, :2, :3] = 14, 15, 16
            for kind, array in (("images", image), ("labels", labels)):
                path = root / "WORD-V0.1.0" / f"{kind}{part}" / f"word_{patient:04d}.nii.gz"
                save_nifti(path, array[:, ::-1], (-0.9, -0.9, 3.0), (250, 437, -395))
    return root


def encode_runs(mask):
    edges = np.flatnonzero(np.diff(mask.ravel(), prepend=False, append=False)) + 1
    edges[1::2] -= edges[::2]
    return " ".join(map(str, edges))


def uw_scan(shape=(30, 22, 8), seed=0):
    """(slices, rows, columns) image, and a mask for each class. The masks overlap, and the end slices have none."""
    image = np.maximum(phantom(shape, seed=seed)[0].T + 300, 0).astype(np.uint16) * 7
    z, y, x = np.ogrid[tuple(slice(0, 1, size * 1j) for size in shape[::-1])]
    centres = ((0.40, 0.42), (0.58, 0.42), (0.49, 0.58))
    return image, [((x - cx) ** 2 + (y - cy) ** 2 < 0.13**2) & (abs(z - 0.5) < 0.22) for cx, cy in centres]


def write_uw_madison(root, scans):
    """`scans` maps names to what `uw_scan` returns."""
    rows = ["id,class,segmentation"]
    for name, (image, masks) in scans.items():
        folder = root / "train" / name.partition("_")[0] / name / "scans"
        folder.mkdir(parents=True)
        for index, plane in enumerate(image):
            height, width = plane.shape
            Image.fromarray(plane).save(folder / f"slice_{index + 1:04d}_{width}_{height}_1.50_1.50.png")
            for organ, mask in zip(UW_CLASSES, masks, strict=True):
                rows.append(f"{name}_slice_{index + 1:04d},{organ},{encode_runs(mask[index])}")
    (root / "train.csv").write_text("\n".join(rows) + "\n")
    return root


def zipped(folder):
    return folder.with_name(shutil.make_archive(folder, "zip", folder.parent, folder.name).rpartition("/")[2])
