"""The paths that are forwarded. Anything else, vLLM's control paths above all, stays out of reach."""

from router.apis.base import Api
from router.apis.chat import Chat
from router.apis.completions import Completions

CHAT = Chat()
COMPLETIONS = Completions()

ROUTES: dict[str, Api] = {"/v1/chat/completions": CHAT, "/v1/completions": COMPLETIONS}
DEFAULT: Api = CHAT
