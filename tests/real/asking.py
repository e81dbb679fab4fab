"""Requests whose greedy answer depends on the start of the prompt, so that wrong KV shows."""

import secrets

import openai

STORY = (
    "The password is marmalade elephant. Anna wrote it on a card, put the card in her coat and walked along the river "
    "to the old library, where the guard was waiting at the door with his lamp. He asked her for it. The password is"
)


async def ask(url, model, *, chat=False, stream=False, max_tokens=6):
    """A salt of its own keeps each request off the blocks that others have cached."""
    options = {"model": model, "max_tokens": max_tokens, "temperature": 0, "stream": stream}
    options["extra_body"] = {"cache_salt": secrets.token_hex(16)}
    async with openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0, timeout=500) as client:
        if chat:
            reply = await client.chat.completions.create(messages=[{"role": "user", "content": STORY}], **options)
        else:
            reply = await client.completions.create(prompt=STORY, **options)
        choices = [part.choices[0] async for part in reply] if stream else reply.choices
    text = "".join(((c.delta if stream else c.message).content or "") if chat else c.text for c in choices)
    assert text.strip()
    return text
