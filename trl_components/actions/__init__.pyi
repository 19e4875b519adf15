from .choices import Choices
from .space import ActionSpace

__all__ = ["ActionSpace", "Choices"]
