"""Write Dataset601_UWMadison. The same as `nnunet-mamba convert uw-madison`; --help lists the options."""

import sys

from nnunet_mamba.cli import main

if __name__ == "__main__":
    sys.exit(main(["convert", "uw-madison", *sys.argv[1:]]))
