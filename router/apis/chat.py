"""OpenAI's chat completions."""

from router.apis.openai import OpenAiStyle


class Chat(OpenAiStyle):
    name = "chat"
