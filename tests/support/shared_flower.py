"""One Flower start for all tests that only need runs."""

from fedflower.experiment.planning import Placement
from fedflower.launch.progress import Display
from fedflower.launch.session import Session


class SharedFlower(Session):
    NODES, WORKERS = 3, 2

    def __init__(self, folder):
        super().__init__(Placement(self.WORKERS, 0, 0, self.WORKERS), 1, self.NODES, folder / "flower.log")
        self.start()

    def run_all(self, folder, runs):
        """`runs` maps a name to its settings. The name is also the run's folder, unless they give one."""
        folder.mkdir(exist_ok=True)
        display = Display(list(map(str, runs)), quiet=True)
        return {name: self.run({"output-dir": str(folder / str(name)), **runs[name]}, display) for name in runs}
