"""How the files of each download are named. Every pattern is searched for in a file's whole path."""

import re

_NIFTI = r"\.nii(?:\.gz)?"

# In some mirrors `patient001_frame01.nii` is a folder, with the image inside under an unrelated name.
ACDC_NIFTI = re.compile(rf"/patient(?P<patient>\d{{3}})_frame(?P<frame>\d+)(?P<label>_gt)?{_NIFTI}(?:/[^/]+{_NIFTI})?$")
ACDC_H5 = re.compile(r"/patient(?P<patient>\d{3})_frame(?P<frame>\d+)(?:_slice_(?P<slice>\d+))?\.h5$")
BTCV_NIFTI = re.compile(rf"/(?:img|(?P<label>label))(?P<patient>\d{{4}})(?:_0000)?{_NIFTI}$")
SYNAPSE_ARRAYS = re.compile(r"/case(?P<patient>\d{4})(?:_slice(?P<slice>\d+)\.npz|\.npy\.h5)$")
UW_MADISON_SLICE = re.compile(
    r"/(?P<scan>case\d+_day\d+)/scans/slice_(?P<slice>\d{1,4})"
    r"_(?P<width>\d+)_(?P<height>\d+)_(?P<sx>\d+\.\d+)_(?P<sy>\d+\.\d+)\.png$"
)
UW_MADISON_TABLE = re.compile(r"/train\.csv$", re.IGNORECASE)
WORD_NIFTI = re.compile(
    rf"/(?:images|(?P<label>labels))(?P<part>Tr|Val|Ts)/word_(?P<patient>\d{{4}})(?:_0000)?{_NIFTI}$"
)

# What a source holds instead, when it holds nothing of the dataset that was asked for.
MISTAKEN_SOURCES = {
    re.compile(r"/DET\d+_avg"): "the averaged images of another challenge",
    re.compile(r"Reg-Training-Testing"): "BTCV's registration task",
    re.compile(r"CervixRawData|/Cervix/"): "BTCV's cervix task",
    re.compile(r"/case_\d+_slice(?:ED|ES)_\d+\.npz$"): "MT-UNet's resampled ACDC slices, whose geometry is unknown",
    **dict.fromkeys([ACDC_NIFTI, ACDC_H5], "ACDC, which `convert acdc` reads"),
    **dict.fromkeys([BTCV_NIFTI, SYNAPSE_ARRAYS], "Synapse, which `convert synapse` reads"),
    UW_MADISON_SLICE: "UW-Madison, which `convert uw-madison` reads",
    WORD_NIFTI: "WORD, which `convert word` reads",
    re.compile(r"\.zip$"): "a zip file: name that file itself, or unpack it",
}
