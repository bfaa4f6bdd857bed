"""The same as `keras-advrobust train`. See --help."""

import sys

from keras_advrobust.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
