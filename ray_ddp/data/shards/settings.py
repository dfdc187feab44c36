"""The flags that reading shards obeys. They are global, since a recipe makes its own sets."""

from dataclasses import dataclass

from ray_ddp.config import Config


@dataclass(frozen=True)
class ShardSettings:
    cache_limit: float = Config.cache_limit  # GB
    retry_seconds: float = Config.storage_timeout

    @classmethod
    def of(cls, config: Config) -> "ShardSettings":
        return cls(config.cache_limit, config.storage_timeout)

    @property
    def cache_bytes(self) -> int:
        return int(self.cache_limit * 1e9)


_current = ShardSettings()


def get_shard_settings() -> ShardSettings:
    return _current


def set_shard_settings(settings: ShardSettings) -> None:
    global _current
    _current = settings
