"""Write Dataset017_Synapse. The same as `nnunet-mamba convert synapse`; --help lists the options."""

import sys

from nnunet_mamba.cli import main

if __name__ == "__main__":
    sys.exit(main(["convert", "synapse", *sys.argv[1:]]))
