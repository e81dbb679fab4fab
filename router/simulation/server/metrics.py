"""/metrics under vLLM's names. Like vLLM's, the gauges move only when a step ends."""

from collections.abc import Iterator, Sequence

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from router.simulation.model import Engine

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"


class Metrics(Collector):
    def __init__(self, engines: Sequence[Engine]) -> None:
        self._ranks = [_RankMetrics(engine, rank) for rank, engine in enumerate(engines)]

    def render(self) -> bytes:
        return generate_latest(self)

    def collect(self) -> Iterator[Metric]:
        for first, *others in zip(*[rank.collect() for rank in self._ranks], strict=True):
            first.samples += [sample for other in others for sample in other.samples]
            yield first


class _RankMetrics:
    def __init__(self, engine: Engine, rank: int) -> None:
        self._engine = engine
        self._rank = str(rank)

    def collect(self) -> Iterator[Metric]:
        config, gauges = self._engine.config, self._engine.gauges
        names, values = ["engine", "model_name"], [self._rank, config.model]
        for name, level in (
            ("num_requests_running", gauges.running),
            ("num_requests_waiting", gauges.waiting),
            ("kv_cache_usage_perc", gauges.kv_used_frac),
        ):
            gauge = GaugeMetricFamily(f"vllm:{name}", name, labels=names)
            gauge.add_metric(values, level)
            yield gauge
        for name, total in self._totals().items():
            counter = CounterMetricFamily(f"vllm:{name}", name, labels=names)
            counter.add_metric(values, total)
            yield counter
        by_source = CounterMetricFamily("vllm:prompt_tokens_by_source", "prompt tokens", labels=[*names, "source"])
        for source, total in self._tokens_by_source().items():
            by_source.add_metric([*values, source], total)
        yield by_source
        settings = {
            "engine": self._rank,
            "block_size": str(config.block_size),
            "num_gpu_blocks": str(config.blocks_total),
            "kv_cache_size_tokens": str(config.blocks_total * config.block_size),
            "enable_prefix_caching": "True",
            "mamba_cache_mode": "none" if config.prefix_reuse == "block" else "align",
            "prefix_cache_retention_interval": config.prefix_reuse.partition(":")[2] or "0",
        }
        info = GaugeMetricFamily("vllm:cache_config_info", "cache settings", labels=list(settings))
        info.add_metric(list(settings.values()), 1)
        yield info

    def _totals(self) -> dict[str, int]:
        counters = self._engine.counters
        return {
            "prompt_tokens": counters.prompt_tokens,
            "generation_tokens": counters.generated_tokens,
            "request_success": counters.finished,
            "num_preemptions": counters.preemptions,
            "prefix_cache_queries": counters.prompt_tokens,
            "prefix_cache_hits": counters.local_hit_tokens,
            "external_prefix_cache_queries": counters.prompt_tokens - counters.local_hit_tokens,
            "external_prefix_cache_hits": counters.transferred_tokens + counters.tier_hit_tokens,
            "nixl_num_failed_transfers": counters.failed_transfers,
            "nixl_num_kv_expired_reqs": counters.expired_leases,
            "nixl_num_notifications_after_expiry": counters.late_reads,
        }

    def _tokens_by_source(self) -> dict[str, int]:
        counters = self._engine.counters
        return {
            "local_compute": counters.prefilled_tokens,
            "local_cache_hit": counters.local_hit_tokens,
            "external_kv_transfer": counters.transferred_tokens + counters.tier_hit_tokens,
        }
