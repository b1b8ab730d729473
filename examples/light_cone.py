"""The light cone of a quench: a domain wall melts in the XXZ chain.

python examples/light_cone.py                draws light_cone.png; needs matplotlib
python examples/light_cone.py --jz 1 --sites 100 --t 30
"""

import argparse
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from hybridsched.apps import mps

DT = 0.2


def melt(sites: int, jz: float, t: float) -> tuple[np.ndarray, np.ndarray]:
    """The times, and Sz on every site at each."""
    model = mps.xxz(sites, jz)
    wall = mps.product_state(model, ["up" if i < sites // 2 else "down" for i in range(sites)])
    times, spins = [0.0], [wall.expect("Sz")]

    def measure(step) -> None:
        times.append(step.time)
        spins.append(step.state.expect("Sz"))

    mps.tebd(model, wall, DT, t, max_bond=32, cutoff=1e-10, callback=measure, progress=True)
    return np.array(times), np.array(spins)


def draw(times: np.ndarray, spins: np.ndarray, jz: float) -> Figure:
    figure = Figure((6, 4.5), layout="constrained")
    axes, distance = figure.add_subplot(), np.arange(spins.shape[1]) - spins.shape[1] // 2 + 0.5
    mesh = axes.pcolormesh(distance, times, spins, cmap="RdBu_r", vmin=-0.5, vmax=0.5)
    figure.colorbar(mesh, label="Sz")
    # A flipped spin in a polarised chain has the energy cos k + const, so its speed is at most 1.
    axes.plot([-times[-1], 0, times[-1]], [times[-1], 0, times[-1]], "w--", scalex=False)
    axes.set(xlabel="distance from the wall", ylabel="time", title=f"XXZ chain, jz = {jz:g}")
    return figure


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--sites", type=int, default=40)
    parser.add_argument("--jz", type=float, default=0.0)
    parser.add_argument("--t", type=float, default=16.0)
    parser.add_argument("--out", type=Path, default=Path("light_cone.png"))
    options = parser.parse_args()
    if not options.out.parent.is_dir():
        parser.error(f"there is no folder {options.out.parent}")
    try:
        draw(*melt(options.sites, options.jz, options.t), options.jz).savefig(options.out, dpi=150)
    except (ValueError, OSError) as error:
        parser.error(str(error))
    print(f"saved to {options.out}")
