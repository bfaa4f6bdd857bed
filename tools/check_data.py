"""The same as `keras-advrobust check_data`. See --help."""

import sys

from keras_advrobust.cli import main

if __name__ == "__main__":
    sys.exit(main(["check_data", *sys.argv[1:]]))
