"""A local rule whose steps can be followed by hand."""

from fedflower.rules import LocalRule


class TowardsOwnNumber(LocalRule):
    """Descends |w - client|^2 / 2, whatever the images are."""

    def gradients(self, images, labels):
        flat = self.network.flat
        return flat.new_ones(()), [flat[segment.span] - self.trainer.client for segment in self.segments]
