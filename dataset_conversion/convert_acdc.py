"""Write Dataset027_ACDC. The same as `nnunet-mamba convert acdc`; --help lists the options."""

import sys

from nnunet_mamba.cli import main

if __name__ == "__main__":
    sys.exit(main(["convert", "acdc", *sys.argv[1:]]))
