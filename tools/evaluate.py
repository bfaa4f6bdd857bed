"""The same as `keras-advrobust evaluate`. See --help."""

import sys

from keras_advrobust.cli import main

if __name__ == "__main__":
    sys.exit(main(["evaluate", *sys.argv[1:]]))
