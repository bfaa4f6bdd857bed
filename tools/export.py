"""The same as `keras-advrobust export`. See --help."""

import sys

from keras_advrobust.cli import main

if __name__ == "__main__":
    sys.exit(main(["export", *sys.argv[1:]]))
