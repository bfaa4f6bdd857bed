"""The same as `keras-advrobust predict`. See --help."""

import sys

from keras_advrobust.cli import main

if __name__ == "__main__":
    sys.exit(main(["predict", *sys.argv[1:]]))
