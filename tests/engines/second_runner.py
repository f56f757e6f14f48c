"""Stand-ins for the compiled parts of the CPU model runner of vLLM's later releases.

`slots` has each running request's row in the tables of state, and `starts` its first token's place
in the batch. There is no speculative decoding.
"""

import torch
from vllm import _cpu_ops as ops


def requests(slots, starts):
    bounds = starts.tolist()
    for index, slot in enumerate(slots.tolist()):
        yield index, slot, slice(bounds[index], bounds[index + 1])


def gather_blocks(tables, output, slots, counts, rows):
    for index, slot in enumerate(slots.tolist()):
        output[index, : counts[slot]] = tables[slot, : counts[slot]]


def map_slots(tables, output, slots, starts, positions, size, is_enabled, padding):
    output.fill_(padding)
    for _, slot, own in requests(slots, starts):
        output[own] = tables[slot, positions[own] // size].long() * size + positions[own] % size


def put_prompts(inputs, following, slots, starts, tokens, prompt_lengths, done):
    for _, slot, own in requests(slots, starts):
        if done[slot] < prompt_lengths[slot]:
            inputs[own] = tokens[slot, done[slot] : done[slot] + own.stop - own.start]


def put_positions(slots, starts, done, positions, lengths):
    lengths.zero_()
    for index, slot, own in requests(slots, starts):
        lengths[index] = done[slot] + own.stop - own.start
        positions[own] = torch.arange(done[slot], lengths[index])


def put_sampled(inputs, slots, last, starts, lengths, prompt_lengths, *_):
    for index, slot, own in requests(slots, starts):
        if lengths[index] > prompt_lengths[slot]:
            inputs[own.stop - 1] = last[slot]
    return starts[1 : len(slots) + 1].long() - 1


def note_sampled(slots, done, last, _, sampled, counts, rejected, starts, tokens, lengths):
    for index, slot in enumerate(slots.tolist()):
        if slot >= 0 and counts[index]:
            last[slot] = tokens[slot, lengths[slot]] = sampled[index, 0]
            lengths[slot] += 1
        if slot >= 0 and starts is not None:
            done[slot] += starts[index + 1] - starts[index]


def sample(logits, slots, temperatures, seeds, positions, divides, *_):
    chosen = logits.argmax(-1)
    for index, slot in enumerate(slots.tolist()):
        if temperatures[slot]:
            generator = torch.Generator().manual_seed(int(seeds[slot] ^ positions[index]))
            scaled = logits[index] / (temperatures[slot] if divides else 1)
            chosen[index] = torch.multinomial(scaled.softmax(-1), 1, generator=generator)
    return chosen


ops.gather_block_table_cpu, ops.compute_slot_mapping_cpu = gather_blocks, map_slots
ops.prepare_prefill_inputs_cpu, ops.prepare_pos_seq_lens_cpu = put_prompts, put_positions
ops.combine_sampled_and_draft_tokens_cpu, ops.post_update_cpu = put_sampled, note_sampled
ops.gumbel_sample_cpu = sample
