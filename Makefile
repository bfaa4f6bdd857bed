PYTHON ?= python3
EXTRAS ?= dev
BIN := .venv/bin
DEMO := runs/demo

.PHONY: install test lint demo

install: .venv/installed

.venv/installed: setup.py
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --upgrade pip
	$(BIN)/pip install --editable '.[$(EXTRAS)]'
	touch $@

test: install
	$(BIN)/pytest

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

demo: install
	$(BIN)/python tools/train.py --gin_file=gin_configs/demo.gin --model_dir=$(DEMO)
	$(BIN)/python tools/evaluate.py --model_dir=$(DEMO) --data=data/shapes --output=$(DEMO)/evaluation
	$(BIN)/python tools/predict.py --model_dir=$(DEMO) --input=data/shapes/test --output=$(DEMO)/predictions
	$(BIN)/python tools/export.py --model_dir=$(DEMO) --output=$(DEMO)/export
	@echo "Pictures: $(DEMO)/predictions/annotated. Curves: $(BIN)/tensorboard --logdir $(DEMO)"
