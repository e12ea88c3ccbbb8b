# FedML pins numpy 1 and protobuf 3, so it cannot share an environment with Flower.
# This second one holds the fedml extra and the test tools, and runs some of the core's tests too.
# moto is the S3 server of the MQTT_S3 tests, which start it and mosquitto on loopback.
# FedML's pinned wandb needs pathtools, which does not build on Python 3.12 or later.
FEDML_PYTHON ?= PYENV_VERSION=3.11 python3.11

.PHONY: test-fedml

test-fedml: .venv-fedml/.ready
	OMP_NUM_THREADS=1 .venv-fedml/bin/pytest tests/fedml $(CORE_TESTS)

.venv-fedml/.ready: pyproject.toml tests/fedml/fedml.mk
	$(FEDML_PYTHON) -m venv --upgrade-deps .venv-fedml
	.venv-fedml/bin/pip install --quiet --no-compile --editable '.[fedml,migrate]' pytest \
		'moto[s3]' flask flask-cors
	tests/fedml/install-mosquitto .venv-fedml
	touch $@
