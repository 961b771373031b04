"""The schema of the nested parts of `results.json`. The reference is generated from the descriptions here.

The parts are plain dictionaries, because users index them. A key that a later release added is `NotRequired`.
"""

from typing import Annotated, Any, Literal, NotRequired

from pydantic import AfterValidator, Field
from typing_extensions import TypedDict  # pydantic does not take the one in `typing` before Python 3.12.

from draftsmith.options.decoding import PRESETS
from draftsmith.registry import one_of


def about(text: str) -> Any:
    return Field(description=text)


class Settings(TypedDict):
    """The settings that were measured. It also has every other option for sampling and drafting."""

    temperature: Annotated[float, about("0 is greedy.")]
    max_new_tokens: Annotated[int, about("The longest answer.")]
    num_speculative_tokens: Annotated[int | None, about("The length of a fixed chain.")]
    tree_size: Annotated[int | None, about("The nodes of a fixed tree.")]
    preset: Annotated[Annotated[str, one_of(filter(None, PRESETS))] | None, about("The preset for drafting.")]
    batch_size: Annotated[int, about("The sequences that were decoded together.")]
    acceptance_only: Annotated[bool, about("Whether answers were replayed, and nothing was timed.")]


class Environment(TypedDict):
    """The machine and the software."""

    device: Annotated[str, about("The target's device.")]
    hardware: Annotated[str, about("The name of the GPU, or the kind of CPU.")]
    tensor_parallel_size: NotRequired[Annotated[int, about("The ranks that shared the target.")]]
    threads: Annotated[int, about("torch's threads.")]
    dtype: Annotated[str, about("The target's type.")]
    linear_kernels: Annotated[list[str], about("The kernels of its linear layers.")]
    attention: NotRequired[Annotated[str, about("`triton` or `sdpa`.")]]
    execution: NotRequired[
        Annotated[str, about("`graph` if any round ran as a graph, after any fallback, and otherwise `eager`.")]
    ]
    python: Annotated[str, about("Its version.")]
    draftsmith: Annotated[str, about("Its version.")]
    torch: Annotated[str, about("Its version.")]
    transformers: Annotated[str, about("Its version.")]


class Intervals(TypedDict):
    """95% bootstrap intervals, from 2,000 resamples of whole conversations. They do not reflect timing noise."""

    mean_accepted_length: Annotated[list[float] | None, about("Null if all resamples agree.")]
    speedup: Annotated[list[float] | None, about("Null likewise, or if nothing was timed.")]


class Latency(TypedDict):
    """Each has the percentiles `p50`, `p95` and `p99`."""

    time_to_first_token: Annotated[dict[str, float] | None, about("In seconds.")]
    time_per_output_token: Annotated[
        dict[str, float] | None,
        about("vLLM's TPOT: the seconds from the first token to the last, over the tokens after the first."),
    ]
    throughput: Annotated[dict[str, float] | None, about("An answer's tokens over its whole time.")]


class Counts(TypedDict):
    """What the rounds drafted and accepted."""

    rounds: Annotated[
        int, about("Verification passes, summed over sequences. vLLM's `num_drafts` leaves out rounds with no draft.")
    ]
    drafted: Annotated[int, about("Draft tokens, counting every node of a tree. In vLLM it is `num_draft_tokens`.")]
    accepted: Annotated[int, about("Draft tokens that were emitted. In vLLM it is `num_accepted_tokens`.")]
    tokens: Annotated[int, about("`rounds + accepted`.")]
    drafted_by_position: Annotated[list[int], about("For each depth, the rounds whose draft reached it.")]
    accepted_by_position: Annotated[list[int], about("For each depth, the rounds that accepted a token there.")]
    mean_accepted_length: Annotated[
        float, about("The acceptance length, τ = `tokens / rounds`. It is 1 for plain decoding.")
    ]
    acceptance_rate: Annotated[
        float, about("`accepted / drafted`. It is low for trees, since only one branch can be accepted.")
    ]
    conditional_acceptance: Annotated[
        list[float],
        about(
            "`accepted_by_position` over the rounds that accepted all earlier depths and had a candidate at this one."
        ),
    ]
    cumulative_acceptance: Annotated[
        list[float],
        about("`accepted_by_position / rounds`, which sums to τ − 1. vLLM calls it the per-position acceptance rate."),
    ]
    rejection_share: Annotated[
        float, about("The share of rounds that ended because all candidates at some depth were wrong.")
    ]


class Figures(Counts):
    """The counts and the times of a group of answers."""

    prompts: Annotated[int, about("The conversations that were measured.")]
    turns: Annotated[int, about("The answers in them.")]
    repetition: Annotated[float, about("The share of 4-grams that came earlier in the same answer. Loops inflate τ.")]
    tokens_per_second: Annotated[
        float | None,
        about(
            "`tokens` over the time spent in rounds, drafting included. In a batch it is the total of all sequences."
        ),
    ]
    baseline_tokens_per_second: Annotated[float | None, about("The same for plain decoding.")]
    speedup: Annotated[
        float | None,
        about(
            "The ratio of those two. Spec-Bench instead takes a ratio of means over prompts, and includes the prefill."
        ),
    ]
    speedup_with_prefill: NotRequired[
        Annotated[float | None, about("The same over whole answers, with the time for their prompts and images.")]
    ]
    intervals: Annotated[Intervals, about("The uncertainty of τ and of the speedup.")]
    latency: Annotated[
        Latency | None, about("Percentiles over answers. Only these count the time of capturing graphs.")
    ]
    baseline_latency: Annotated[Latency | None, about("The same for plain decoding.")]
    seconds: Annotated[
        dict[str, float] | None,
        about(
            "The time spent in `prefill`, `drafting`, `verifying` and `other`. A graph's drafting is timed once, at "
            "capture."
        ),
    ]


class Threshold(TypedDict):
    """What the chain would have done had it stopped where the drafter was unsure."""

    min_probability: Annotated[
        float,
        about("A draft stops before the first token that is less likely than this among the drafter's ten likeliest."),
    ]
    drafted_by_position: Annotated[list[int], about("For each depth, the rounds that would have drafted it.")]
    accepted_by_position: Annotated[list[int], about("For each depth, the rounds that would have accepted it.")]


class ReplayedChain(Counts):
    """The drafter alone, drafting a chain under an engine's rule."""

    length: Annotated[int, about("4, or a whole block for a block drafter.")]
    longest: Annotated[int | None, about("The drafter's greatest depth, if it has one.")]
    prompts: NotRequired[Annotated[int, about("The conversations that it was replayed on.")]]
    context: NotRequired[Annotated[float, about("The mean length of a sequence.")]]
    intervals: NotRequired[Annotated[dict[str, list[float] | None], about("The interval of `mean_accepted_length`.")]]
    room_by_position: NotRequired[
        Annotated[
            list[float], about("For each depth, the share of rounds that the answer's end did not cut short there.")
        ]
    ]
    by_min_probability: NotRequired[Annotated[list[Threshold], about("The counts at each threshold.")]]


class Chain(ReplayedChain):
    """The drafter alone, drafting its likeliest tokens as a chain. This is the figure to compare with an engine."""

    sampled: NotRequired[
        Annotated[ReplayedChain, about("Above temperature 0: with sampled drafts and block verification instead.")]
    ]


class Gain(TypedDict):
    """The paired speedup of the drafter with lookup over lookup alone."""

    speedup: Annotated[float | None, about("The ratio of their rates.")]
    interval: Annotated[list[float] | None, about("Its 95% interval.")]


class Headline(TypedDict):
    """The figures without the answers that loop. If all of them loop, none is left out."""

    answers: Annotated[int, about("All the answers.")]
    looping: Annotated[int, about("Those whose last 128 tokens have a `repetition` above 0.5.")]
    by_proposer: Annotated[dict[str, Figures], about("Its speedups are null with fewer than five prompts.")]
    gain_over_lookup: Annotated[Gain | None, about("Null unless both were timed.")]
    chain: Annotated[Chain | None, about("Null without a drafter.")]


class Costs(TypedDict):
    """The inputs of the cost model, in plain steps. Each is timed apart, as a graph if rounds are captured."""

    plain_step_seconds: Annotated[float, about("The unit of the others.")]
    verify: Annotated[list[float], about("Passes over 1 to 9 tokens, or up to a whole block.")]
    first_draft_step: Annotated[float, about("The drafter's first step.")]
    further_draft_step: Annotated[float, about("Each of its further steps.")]


class Divergence(TypedDict):
    """Where a greedy answer differs from plain decoding's."""

    prompt: Annotated[int, about("The index of the conversation.")]
    turn: NotRequired[Annotated[int, about("The turn, from 0.")]]
    position: Annotated[int, about("The first token that differs.")]
    logit_gap: Annotated[
        float | None, about("The gap between the two tokens' logits. It is null if one answer simply ends earlier.")
    ]
    noise: NotRequired[
        Annotated[
            float | None,
            about(
                "How far the gap between the two best logits moves between plain decoding and one pass over the same "
                "tokens. A gap of up to twice this is put down to rounding."
            ),
        ]
    ]


class Perplexity(TypedDict):
    """The target's perplexity at temperature 1."""

    plain: Annotated[float, about("On plain decoding's answers.")]
    speculative: Annotated[float, about("On the speculative ones.")]


class Drift(TypedDict):
    """How far Medusa-2's adapter has changed the target, on the original's answers."""

    kl: Annotated[float, about("KL(original‖adapted) for each token.")]
    original_perplexity: Annotated[float, about("The original's perplexity.")]
    adapted_perplexity: Annotated[float, about("The adapted target's.")]


class Sample(TypedDict):
    """One prompt and its answer."""

    prompt: Annotated[str, about("The last message.")]
    answer: Annotated[list[list[str]], about("Its pieces of text, each with who proposed it.")]


class Race(TypedDict):
    """Two servers, with and without the drafter, timed on the same requests."""

    batch_size: Annotated[int, about("The concurrent requests.")]
    tokens_per_second: Annotated[float, about("With the drafter, prefill included.")]
    baseline_tokens_per_second: Annotated[float, about("Without it.")]
    speedup: Annotated[float, about("The ratio of those two.")]
    interval: Annotated[list[float] | None, about("Its 95% interval.")]


class ServedCosts(TypedDict):
    """What a round cost in the engine, in its plain steps. The cache keeps this for later predictions."""

    engine: Annotated[str, about("The engine.")]
    hardware: Annotated[str, about("What it ran on.")]
    file_type: Annotated[str | None, about("The target's file type, if the engine tells it.")]
    drafter: Annotated[dict[str, Any], about("The drafter's `method`, `weights` and `block_size`.")]
    batch_size: Annotated[int, about("The concurrent requests.")]
    num_speculative_tokens: Annotated[int, about("The length that the server drafted.")]
    verify: Annotated[list[float], about("Passes over 1, 2, 3, … tokens. It is empty if only whole rounds were timed.")]
    first_draft_step: Annotated[float, about("The drafter's first step.")]
    further_draft_step: Annotated[float, about("Each of its further steps.")]
    catch_up: Annotated[float, about("The drafter's pass over the verified tokens, as a share of the target's.")]
    measured_at: Annotated[float, about("In seconds since 1970.")]


class Served(TypedDict):
    """What the engine at `--endpoint` counted on the same prompts."""

    url: Annotated[str, about("The server's address, without credentials.")]
    engine: NotRequired[Annotated[str, about("The engine.")]]
    num_speculative_tokens: Annotated[int, about("The length that it drafted.")]
    rounds: Annotated[int, about("Its verification passes.")]
    tokens: NotRequired[Annotated[int, about("The tokens that it returned, without each answer's first.")]]
    drafted: Annotated[int, about("Its draft tokens.")]
    accepted: Annotated[int, about("Those that it accepted.")]
    mean_accepted_length: Annotated[
        float, about("`tokens / rounds`. The engine's own figure counts an answer's last round otherwise.")
    ]
    acceptance_rate: Annotated[float, about("`accepted / drafted`.")]
    cumulative_acceptance: Annotated[
        list[float], about("For each depth, the share of rounds that accepted a token there.")
    ]
    by_concurrency: NotRequired[Annotated[list[Race], about("The timings, with `--baseline-endpoint`.")]]
    costs: NotRequired[Annotated[list[ServedCosts], about("The costs that were stored.")]]
    stops_early: NotRequired[Annotated[bool, about("Whether it stopped drafts where the drafter was unsure.")]]
    alone: NotRequired[
        Annotated[
            bool,
            about(
                "The target was not loaded, so the figures at the top are the engine's too, and `repetition` was not "
                "measured."
            ),
        ]
    ]


class BestChain(TypedDict):
    """The best chain at one load."""

    batch_size: Annotated[int, about("The concurrent requests.")]
    num_speculative_tokens: Annotated[int, about("The shortest chain whose time for a token is within 1% of the best.")]
    min_probability: NotRequired[Annotated[float, about("The threshold at which a draft should stop, or 0.")]]
    mean_accepted_length: Annotated[float, about("The predicted τ.")]
    predicted_speedup: Annotated[float, about("Over plain decoding.")]


class Load(TypedDict):
    """A range of loads that share a best chain. It ends where the next begins."""

    batch_size: Annotated[int, about("The fewest concurrent requests in it.")]
    num_speculative_tokens: Annotated[int, about("The best chain, or 0 where plain decoding is faster.")]


class Deployment(TypedDict):
    """The prediction for an engine or for hardware."""

    engine: Annotated[str | None, about("The engine.")]
    hardware: Annotated[str | None, about("The hardware that was named or assumed.")]
    cards: NotRequired[Annotated[int, about("The GPUs that the target is split over.")]]
    basis: Annotated[str, about("The costs that it rests on.")]
    file_type: NotRequired[Annotated[str | None, about("The target's file type, if the costs were measured with one.")]]
    warning: NotRequired[Annotated[str | None, about("Why no drafter can help there, if none can.")]]
    by_concurrency: Annotated[
        list[BestChain], Field(min_length=1), about("The first is for the load that was asked for.")
    ]
    schedule: NotRequired[
        Annotated[list[Load], about("The best chain at every load, or nothing if costs are known for only one.")]
    ]
    sampled_drafts: NotRequired[
        Annotated[bool, about("Whether it assumes sampled drafts and block verification, because they accept more.")]
    ]


class ContextPoint(TypedDict):
    """The chain's acceptance after some earlier turns. Answers that loop are left out."""

    prompt_tokens: Annotated[int, about("The mean length of a prompt, with those turns.")]
    prompts: Annotated[int, about("The answers that were counted.")]
    mean_accepted_length: Annotated[float, about("Their τ.")]
    interval: Annotated[list[float] | None, about("Its 95% interval.")]


class ByContext(TypedDict):
    """The same first questions, asked after more and more unrelated turns that the target wrote."""

    max_context: Annotated[int, about("The context to serve.")]
    length: Annotated[int, about("The chain's length.")]
    points: Annotated[list[ContextPoint], about("The shortest first. It has no earlier turns.")]
    not_measured: Annotated[str | None, about("Why they do not reach `max_context`, if they do not.")]


class Reason(TypedDict):
    """Why some rows were left out."""

    reason: Annotated[str, about("In words.")]
    rows: Annotated[int, about("How many.")]


class Skipped(TypedDict):
    """The rows that one stage left out."""

    rows: Annotated[int, about("How many it left out.")]
    of: Annotated[int, about("How many it was given.")]
    reasons: Annotated[list[Reason], about("The commonest first.")]


class Paired(TypedDict):
    """Two drafters' τ as chains of one length, on the same answers."""

    prompts: Annotated[int, about("The conversations.")]
    a: Annotated[float, about("The first drafter's τ.")]
    b: Annotated[float, about("The second's.")]
    difference: Annotated[float, about("`b` less `a`.")]
    interval: Annotated[list[float] | None, about("Its 95% interval. It is null if all resamples agree.")]
    better: Annotated[
        Literal["a", "b"] | None, about("It is null if the interval includes 0, or with fewer than five prompts.")
    ]


class Recorded(TypedDict):
    """The chain's acceptance at the end of the drafter's training, on its own held-out prompts."""

    length: Annotated[int, about("The chain's length.")]
    mean_accepted_length: Annotated[float, about("Its τ.")]
    interval: Annotated[list[float] | None, about("Its 95% interval.")]


class Standing(TypedDict):
    """A method's result in a run's comparison."""

    method: Annotated[str, about("The method.")]
    steps: Annotated[int, about("The steps of its brief training.")]
    mean_accepted_length: Annotated[float, about("Its τ as a chain.")]
    num_speculative_tokens: Annotated[int, about("Its best chain.")]
    predicted_speedup: Annotated[float, about("With that chain.")]
    basis: NotRequired[Annotated[str, about("The costs that this rests on.")]]
    sibling: NotRequired[Annotated[str | None, about("The existing model that was tried as it is.")]]
    against_winner: NotRequired[Annotated[Paired, about("The winner is `a`, and this method is `b`.")]]


class Continuation(TypedDict):
    """How a run that was given more minutes compares with the earlier one, on the same prompts."""

    minutes: Annotated[list[float], about("The earlier budget and the new one.")]
    length: Annotated[int, about("The chain that was compared.")]
    prompts: Annotated[int, about("The prompts that it was compared on.")]
    before: Annotated[float, about("The earlier τ.")]
    after: Annotated[float, about("The new τ.")]
    interval: Annotated[list[float] | None, about("The 95% interval of the difference.")]
    replaced: Annotated[bool, about("Whether the new drafter was kept.")]


class Training(TypedDict):
    """What a run says of itself. If it has `rows`, it has the keys from `available_rows` to `growth` too."""

    rows: NotRequired[Annotated[int, about("The rows that it took.")]]
    self_written_rows: NotRequired[Annotated[int, about("Those among them that the target wrote.")]]
    available_rows: NotRequired[Annotated[int | None, about("The data's rows, if they are known.")]]
    tokens: NotRequired[Annotated[int, about("The tokens of its examples.")]]
    epochs: NotRequired[Annotated[float, about("Its passes over them.")]]
    sources: NotRequired[Annotated[int, about("The number of data sources.")]]
    growth: NotRequired[Annotated[float | None, about("The relative growth of τ − 1 for each doubling of the time.")]]
    seconds: NotRequired[Annotated[dict[str, float] | None, about("The time of each phase.")]]
    methods: NotRequired[Annotated[list[Standing] | None, about("The methods that it compared, the best first.")]]
    continued: NotRequired[Annotated[Continuation, about("How more minutes changed it.")]]
    deleted: NotRequired[Annotated[str, about("The file whose deletion left it without an account.")]]


def _whole_account(training: Training) -> Training:
    keys = "rows", "available_rows", "tokens", "epochs", "sources", "growth"
    if "rows" in training and (missing := [key for key in keys if key not in training]):
        raise ValueError(f"it has no {missing[0]}")
    return training


WholeTraining = Annotated[Training, AfterValidator(_whole_account)]
