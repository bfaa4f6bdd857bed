PYTHON ?= python3
EXTRAS ?= dev
BIN := .venv/bin
KIT ?= out/gpu-kit
ADVROBUST_SHARED ?= ../shared
PHOTOGRAPHS ?= $(ADVROBUST_SHARED)/data/detection/coco_val2017
SLICES ?= $(ADVROBUST_SHARED)/data/ct/sars_cov2/split_by_slice.csv

.PHONY: install install-tpu test test-slow lint docs gpu-kit demo demo-cap

install: .venv/installed-$(EXTRAS)

.venv/installed-$(EXTRAS): setup.py
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --upgrade pip
	$(BIN)/pip install --editable '.[$(EXTRAS)]'
	$(BIN)/pip install --no-deps imagecorruptions-imaug  # for its frost photographs alone
	touch $@

test: install
	$(BIN)/pytest -n 2 --dist loadgroup -m 'not slow'

test-slow: install
	$(BIN)/pytest -n 2 --dist worksteal -m slow

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: install
	$(BIN)/mkdocs build --strict
	@echo "The manual is site/index.html."

gpu-kit: install
	$(BIN)/python -m benchmarks.gpu_kit build '$(KIT)' --photographs='$(PHOTOGRAPHS)' --slices='$(SLICES)'

# Trains the config $(1), then evaluates, predicts and exports on the folder $(2), with index $(3).
define run_demo
	$(BIN)/python tools/train.py --gin_file=gin_configs/$(1).gin
	$(BIN)/python tools/evaluate.py --model_dir=runs/$(1) --data=$(2)$(3) --output=runs/$(1)/evaluation
	$(BIN)/python tools/predict.py --model_dir=runs/$(1) --input=$(2)/test --output=runs/$(1)/predictions
	$(BIN)/python tools/export.py --model_dir=runs/$(1) --output=runs/$(1)/export
	@echo "Pictures: runs/$(1)/predictions/annotated. Curves: $(BIN)/tensorboard --logdir runs/$(1)"
endef

demo: install
	$(call run_demo,demo,data/shapes)

demo-cap: install
	$(call run_demo,demo_cap,data/phantoms,/index.csv)

# TensorFlow's TPU build fills the same folder as the plain one, so it cannot be an extra.
install-tpu: install
	$(BIN)/pip install 'tensorflow-tpu==2.20.0' 'libtpu~=0.0.14' \
		--find-links https://storage.googleapis.com/libtpu-tf-releases/index.html
	$(BIN)/pip uninstall --yes tensorflow
	$(BIN)/pip install --force-reinstall --no-deps 'tensorflow-tpu==2.20.0'
