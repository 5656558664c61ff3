"""What SGLang's flags and start-up log say."""

from tokroof.core.specs.setup import DSPARK, EAGLE3, MTP
from tokroof.engines.reading.dialect import (
    Dialect,
    Found,
    check_dspark,
    plain,
    read_capacity,
    read_draft,
    read_limits,
)
from tokroof.engines.reading.log_lines import LogLine
from tokroof.engines.reading.settings import Settings
from tokroof.engines.releases import find_release
from tokroof.errors import InputError

_DRAFTS = {"nextn": MTP, "eagle3": EAGLE3, "dspark": DSPARK, "standalone": None}


class Reader(Dialect):
    name = "sglang"
    LOG_LINES = (
        LogLine("server_args=", r"(?:ServerArgs\(|\{)(?P<listed>.*)", starts="server"),
        LogLine(
            "max_total_num_tokens=",
            r"(?P<logged_tokens>\d+), (?:chunked_prefill_size=(?P<rank_budget>-?\d+), )?"
            r"max_prefill_tokens=\d+, "
            r"max_running_requests=(?P<rank_seqs>\d+), context_len=(?P<max_context>\d+)",
        ),
    )

    def is_whole_flag(self, flag: str) -> bool:
        return find_release(self.name).has_flag(f"--{plain(flag)}")

    def read(self, settings: Settings, found: Found) -> None:
        read_limits(settings, found)
        options = found.options
        gpus, copies = options["tp"] or 1, settings.count("dp") or 1
        ranks = settings.count("attention_dp") or 1
        if settings.switch("dp_attention") and ranks == 1:
            ranks, copies = copies, 1
        found.fields["replicas"] = copies
        # All-to-all kernels need whole experts, so it then ignores --ep-size.
        is_spread = settings.switch("expert_parallel") or settings.text("all_to_all")
        stated = settings.count("ep")
        options["ep"] = gpus if is_spread else stated
        if gpus % ranks:
            raise InputError(f"The server's {ranks} attention ranks don't divide its --tp-size.")
        if ranks > 1:  # --tp-size counts all the GPUs
            options |= {"dp": ranks, "tp": gpus // ranks, "ep": options["ep"] or 1}
        # Flags give the limits of all the ranks, as our options do. A log gives one rank's.
        if seqs := settings.count("rank_seqs"):
            options["max_seqs"] = seqs * ranks
        if budget := settings.count("rank_budget"):
            options["token_budget"] = budget * ranks
        options["eager"] = settings.switch("eager") or None
        is_text = [settings.switch("text_only"), settings.switch("no_media")]
        options["text_only"] = any(is_text) or None
        if "no_prefix_cache" in settings:
            found.fields["prefix_caching"] = not settings.switch("no_prefix_cache")
        # EAGLE with no heads of its own takes the model's MTP layer.
        has_heads = settings.text("draft") not in (None, settings.text("model"))
        read_draft(settings, found, _DRAFTS if has_heads else _DRAFTS | {"eagle": MTP})
        if options.get("draft") == DSPARK:  # its one step proposes a whole block
            verified = settings.count("verified_tokens")
            options["draft_tokens"] = settings.count("draft_block") or (verified and verified - 1)
        check_dspark(settings, found, self.name)
        read_capacity(settings, found)
