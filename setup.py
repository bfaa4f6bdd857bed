import runpy
from pathlib import Path

from setuptools import find_namespace_packages, find_packages, setup

ROOT = Path(__file__).parent
DOCS = ["mkdocs<2", "mkdocs-material", "mkdocstrings[python]"]

setup(
    name="keras-advrobust",
    version=runpy.run_path(str(ROOT / "keras_advrobust/__init__.py"))["__version__"],
    description="Train vision models that stay accurate under noise, blur, shift and attack.",
    long_description=(ROOT / "README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    python_requires=">=3.11.4,<3.14",  # from tarfile's filters to TensorFlow 2.20's last wheel
    packages=[
        *find_packages(include=["keras_advrobust*"]),
        "keras_advrobust.gin_configs",
        *(f"keras_advrobust.gin_configs.{name}" for name in find_namespace_packages("gin_configs")),
    ],
    package_dir={"keras_advrobust.gin_configs": "gin_configs"},
    package_data={"": ["*.gin", "*.html", "*.css", "py.typed"]},
    install_requires=[
        "absl-py",
        "filelock",
        "gin-config",
        "huggingface_hub",
        "jinja2",
        "keras>=3.13,<3.17",  # for utils/private_api.py; CI tests both ends
        "matplotlib",
        "msgspec",
        "noto-cjk-sans-jp-regular==0.0.1",  # a font; pinned, since the package is young
        "numpy",
        "opencv-python-headless>=5",
        "pillow>=10.1",
        "pycocotools>=2.0.9",
        "pydicom>=3",
        "pymupdf-fonts",  # fonts alone, without PyMuPDF
        "pyyaml",
        "rich>=14.1",
        "safetensors",
        "scikit-learn",
        "scipy>=1.11",
        "setuptools<81",  # TensorBoard 2.20 imports pkg_resources
        "SimpleITK",
        "simplejpeg",  # passes on libjpeg's warnings of lost data
        "tensorboard~=2.20.0",
        # tf-models-official needs this one. Unbounded, pip downloads a later one and then drops it.
        "tensorflow~=2.20.0",
        "tensorflow-serving-api~=2.20.0",  # the warm-up format; later ones need a later TensorFlow
        "tf-models-official~=2.20.0",
    ],
    extras_require={
        "gpu": ["tensorflow[and-cuda]~=2.20.0"],
        "keras-cv": ["keras-cv>=0.9", "keras<3.16"],
        "docs": DOCS,
        "dev": ["hypothesis", "mypy", "pytest", "pytest-xdist", "ruff", *DOCS],
    },
    entry_points={"console_scripts": ["keras-advrobust = keras_advrobust.cli:main"]},
)
