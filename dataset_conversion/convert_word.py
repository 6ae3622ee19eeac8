"""Write Dataset602_WORD. The same as `nnunet-mamba convert word`; --help lists the options."""

import sys

from nnunet_mamba.cli import main

if __name__ == "__main__":
    sys.exit(main(["convert", "word", *sys.argv[1:]]))
