"""Where the epochs of a call of `controller.fit` begin and end."""

from controller.policy.epochs import Epochs

CallEpochs = Epochs
