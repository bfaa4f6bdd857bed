import pytest

from keras_advrobust.cli import main
from keras_advrobust.detection.data.synthetic import generate_shapes


@pytest.fixture(scope="session")
def shapes(tmp_path_factory):
    return generate_shapes(str(tmp_path_factory.mktemp("data") / "shapes"), train=200, others=12)


@pytest.fixture(scope="session")
def train_command(shapes):
    """Builds a short run of the demo config, without the attack unless it is asked for."""

    def command(folder, *params, attack=False, data=shapes):
        params = ("IMAGE_SIZE=64", "EfficientDet.anchor_scale=2.5", *params)
        if not attack:
            params += ("DetAdvProp.attack=None",)
        flags = [f"--gin_params={param}" for param in params]
        return ["train", "--gin_file=demo.gin", f"--data={data}", f"--model_dir={folder}", *flags]

    return command


@pytest.fixture(scope="session")
def trained(train_command, tmp_path_factory):
    """A Det-AdvProp run that has learnt enough to detect."""
    folder = tmp_path_factory.mktemp("runs") / "shapes"
    assert main(train_command(folder, "STEPS=100", "train.evaluations=2", attack=True)) == 0
    return folder


@pytest.fixture
def error_of(capsys):
    """Runs a command that must fail with a user error, and returns its one-line message."""

    def run(arguments):
        capsys.readouterr()
        assert main(arguments) == 2
        output = capsys.readouterr().err
        assert output.count("Error: ") == 1
        message = output.split("Error: ")[1].strip()
        assert "\n" not in message
        return message

    return run
