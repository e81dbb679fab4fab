"""Every setting of `serve`, from flags, `PD_ROUTER_*` variables and a config file, in that order of precedence."""

from router.settings.loading import Loader, load_settings
from router.settings.model import Settings

__all__ = ["Loader", "Settings", "load_settings"]
