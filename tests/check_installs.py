"""Install from a built wheel and from a git URL, outside the checkout, and train with each.

The dependencies come from the running environment, so that nothing large is installed twice.
"""

import subprocess
import sys
import sysconfig
import tempfile
import venv
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[1].resolve()
TINY = ["hidden=[8]", "total_steps=60", "warmup_steps=50", "eval.episodes=1"]


def check(source, place, commands):
    venv.create(place / "env")
    python = place / "env/bin/python"
    # A path in a .pth file does not bring that folder's editable install of this package with it.
    (packages,) = place.glob("env/lib/*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    pip = [python, "-m", "pip", "install", "--quiet", "--no-deps", "--ignore-installed"]
    subprocess.run([*pip, source], check=True, cwd=place)
    code = "import trl_components; print(trl_components.__file__)"
    assert str(packages) in subprocess.check_output([python, "-c", code], cwd=place, text=True)
    for command in commands:
        subprocess.run([place / "env/bin/trl-components", *command, *TINY], check=True, cwd=place)
    assert len(list(place.glob("runs/*/summary.json"))) == len(commands)


def check_complete(wheel):
    """pyproject.toml lists the packages by hand, so a new one can be left out."""
    sources = {str(path.relative_to(ROOT)) for path in ROOT.glob("trl_components/**/*.py*")}
    with zipfile.ZipFile(wheel) as archive:
        missing = {name for name in sources if "__pycache__" not in name} - {*archive.namelist()}
    assert not missing, f"The wheel lacks {sorted(missing)}."


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name).resolve()
        build = [sys.executable, "-m", "build", "--outdir", folder, ROOT]
        subprocess.run(build, check=True, stdout=subprocess.DEVNULL)
        with_data_files = ["continual", "preset=salina_td3", "control.every=0"]
        (wheel,) = folder.glob("*.whl")
        check_complete(wheel)
        check(wheel, folder / "wheel", [["sac"], with_data_files])
        if (ROOT / ".git").exists():
            check(f"git+{ROOT.as_uri()}", folder / "git", [["sac"]])
    print("The installed package trains.")
