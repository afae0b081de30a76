"""What is stored, where, and for how long once nothing uses it."""

from fumehood.storage.layers import Kind

_HOUR = 3600
_DAY = 24 * _HOUR

UNTAGGED = "fumehood-build"
"""The repository of images that were built with no tag. Whoever wants one builds it again."""

IMAGES = Kind("image", "images-v1/images")
# What no image needs is from a pull that was cut short, and may yet carry on.
IMAGE_LAYERS = Kind("image layer", "images-v1/layers", idle=_DAY)
DOWNLOADS = Kind("download", "images-v1/partial", idle=_DAY)
BUILD_STEPS = Kind("build step", "builds-v1/steps", idle=30 * _DAY)
PACKAGES = Kind("packages", "packages-v1")
BASES = Kind("base", "layers-v1/bases", in_state=True, idle=7 * _DAY)
CAPTURES = Kind("snapshot layer", "layers-v1/captures", in_state=True, idle=0)
MEMORY_IMAGES = Kind("memory image", "layers-v1/memory", in_state=True, idle=0)
PRELOADED = Kind("preloaded gvisor", "preloaded-v1", idle=600)
GUESTS = Kind("compiled guest", "image-guests-v1", idle=30 * _DAY)
PYTHONS = Kind("fallback python", "lent-python-v1", idle=30 * _DAY)
MICROVM_ROOTS = Kind("microvm root", "microvm-v1/roots", idle=7 * _DAY)
MICROVM_SAVED = Kind("booted microvm", "microvm-v1/saved", idle=_HOUR)
MICROVM_PROBES = Kind("kvm probe", "microvm-v1/probes", idle=_DAY)
MICROVM_CAPTURES = Kind("microvm snapshot", "microvm-v1/captures", in_state=True, idle=None)
MICROVM_STORAGE = Kind("microvm disk", "microvm-v1/storage", in_state=True, idle=None)

ALL = tuple(kind for kind in list(globals().values()) if isinstance(kind, Kind))
