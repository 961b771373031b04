"""One rank of a conversation with a tensor-parallel target. It saves the answers that it got, and what it prefilled."""

import json
import os
import sys
from pathlib import Path

from draftsmith import Decoder
from draftsmith.decode import engine
from tests import tiny

PROMPT = tiny.random_tokens(20) * 2

if __name__ == "__main__":
    (target, drafter, folder), rank = sys.argv[1:], int(os.environ["RANK"])
    prefilled, prefill = [], engine.prefill
    engine.prefill = lambda *given: prefilled.extend(given[2]) or prefill(*given)
    decoder = Decoder.from_pretrained(target, drafter, tensor_parallel_size=2)
    tiny.fix_costs(decoder, lambda rows: 1 + 100 * rank * rows)

    opening = decoder.generate(PROMPT, max_new_tokens=12).token_ids
    *_, reply = decoder.stream([*PROMPT, *opening, 9], max_new_tokens=12)
    unseeded = decoder.generate(PROMPT, max_new_tokens=12, temperature=1.0).token_ids
    answers = opening, reply.result.token_ids, unseeded
    Path(folder, f"{rank}.json").write_text(json.dumps({"answers": answers, "prefilled": prefilled}))
