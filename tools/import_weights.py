"""The same as `keras-advrobust import_weights`. See --help."""

import sys

from keras_advrobust.cli import main

if __name__ == "__main__":
    sys.exit(main(["import_weights", *sys.argv[1:]]))
