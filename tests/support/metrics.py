"""A router's or an engine's /metrics, read by Prometheus's own parser.

seen = await scraped(router.http)
seen.total("retries_total"), seen.total("target_choices_total", leg="decode"), seen.by("engine", "engine_up")
"""

from collections import Counter

from prometheus_client.parser import text_string_to_metric_families


class Scrape:
    def __init__(self, text, prefix="pd_router_"):
        self.text, self._prefix = text, prefix
        self.families = list(text_string_to_metric_families(text))

    def samples(self, name, **labels):
        name = self._prefix + name
        assert any(name.startswith(family.name) for family in self.families), f"no metric is named {name}"
        every = [sample for family in self.families for sample in family.samples]
        return [sample for sample in every if sample.name == name and labels.items() <= sample.labels.items()]

    def total(self, name, **labels):
        return sum(sample.value for sample in self.samples(name, **labels))

    def by(self, label, name, **labels):
        """Totals for each value of one label, without those at zero."""
        totals = Counter()
        for sample in self.samples(name, **labels):
            totals[sample.labels[label]] += sample.value
        return {key: total for key, total in totals.items() if total}


async def scraped(http, url="/metrics", prefix="pd_router_"):
    reply = await http.get(url)
    assert reply.status_code == 200, reply.text
    return Scrape(reply.text, prefix)
