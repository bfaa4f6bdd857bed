"""The same as `keras-advrobust benchmark`. See --help."""

import sys

from keras_advrobust.cli import main

if __name__ == "__main__":
    sys.exit(main(["benchmark", *sys.argv[1:]]))
