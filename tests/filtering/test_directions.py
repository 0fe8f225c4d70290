import asyncio

from nbmilter.filtering import directions
from nbmilter.filtering.directions import Direction, DirectionResolver
from nbmilter.mail.envelope import Client, Envelope, EnvelopeAddress


def test_messages_on_both_sides_of_a_reload_use_their_own_settings(make_settings, monkeypatch):
    previous, current = (
        make_settings(domains=[domain], internal_networks=["192.0.2.0/24"])
        for domain in ("old.example", "new.example")
    )
    recipient = EnvelopeAddress.parse("<user@new.example>")
    envelope = Envelope(EnvelopeAddress.parse("<>"), [recipient], Client("192.0.2.7"))
    load_site_definition, loaded_settings = directions.load_site_definition, []

    def record_load(settings):
        loaded_settings.append(settings)
        return load_site_definition(settings)

    async def resolve_interleaved():
        resolver = DirectionResolver()
        return await asyncio.gather(
            *(
                resolver.resolve_directions(envelope, settings)
                for settings in [previous, current] * 2
            )
        )

    monkeypatch.setattr(directions, "load_site_definition", record_load)
    assert asyncio.run(resolve_interleaved()) == [{recipient: Direction.OUTGOING}, {}] * 2
    assert len(loaded_settings) == 2
