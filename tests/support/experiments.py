from fedflower.config import Config
from fedflower.experiment.inputs import Inputs
from fedflower.experiment.preparation import Experiment


def prepare(**settings):
    inputs = Inputs.load(Config.parse(settings))
    return Experiment.prepare(inputs, inputs.classes)
