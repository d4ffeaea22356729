"""What an operator can do about each cause of misses, and about each kind of change."""

CAUSES = {
    "prompt_changed": "Recent prompts were nearly the same, but differed early. Put what varies last.",
    "evicted": "These prefixes were computed before, but no replica held them any more. Add cache (a host "
    "tier, an FP8 cache, more GPU memory) or replicas, or run fewer conversations at once.",
    "routed_away": "Another replica held more of these prompts. Some of this is the price of spreading "
    "load. If it is large, use --policy cache_aware, allow a longer --max-hold-secs, or add replicas.",
    "block_rounding": "A hit ends at a whole block and, on a hybrid model, at a saved state. Use a smaller "
    "--block-size or --prefix-match-unit on the replicas, or make the shared start of prompts longer.",
    "index_wrong": "Replicas reported fewer hits than the router expected. Run `kvroute doctor`: prefix "
    "caching may be off, events missing, or the router's tokenizer or template not the replicas'.",
}

CHANGES = {
    "timestamp": "A date or time changes here. Move it to the last message, or round it to the day.",
    "id": "An id changes here. Move it to the last message, or send it in a header.",
    "number": "A number changes here. Move it to the last message.",
    "whitespace": "Only spaces or line ends differ here. Build this text in one way everywhere.",
    "reordered_tools": "The same tools come in another order. Sort them by name.",
    "tools_changed": "Tools were added or removed. Send one list always, and narrow it with tool_choice.",
    "reordered_documents": "The same passages come in another order. Sort them by a key that stays the same.",
    "reordered_keys": "The same JSON has its keys in another order. Serialise it with sorted keys.",
    "history_edited": "Earlier messages were removed or inserted. Only append; trim rarely, in big steps.",
    "reasoning_removed": "The client changed whether it sends earlier reasoning. Send it always or never.",
    "dropped_reasoning": "The chat template drops earlier reasoning at each new user message. Keep it with "
    'chat_template_kwargs: {"preserve_thinking": true} for Qwen3.6, {"clear_thinking": false} for GLM-4.7.',
    "template": "The requests agree here, but the chat template renders them differently: it prints the "
    "date, or rewrites earlier turns. Look for a switch in it, or give the replicas one that only appends.",
    "template_switch": "This setting of the chat template differs. Keep it the same within a conversation.",
    "text": "The text differs here, and what follows is the same. Put what varies last.",
    "other_cache": "Models, adapters and salts each have a cache of their own.",
    "new_content": "What follows is new, so nothing is lost.",
    "reply_opening": "The template opens a reply in one way and shows it later in another, so the first "
    'reply is computed again. Qwen3.6 stops this with chat_template_kwargs: {"preserve_thinking": true}.',
    "unknown": "The bodies were too large, compressed or not text. `kvroute explain A B` compares two.",
}
