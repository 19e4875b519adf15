"""`python -m trl_components`, which is how torchrun starts the command."""

from trl_components.cli import main

if __name__ == "__main__":
    main()
