import type { Checkpoint, Pacer } from '../../pacing/pacer';
import type { Carry } from '../../protocol/finish';
import type { Move } from '../../protocol/move';
import { sum } from '../../quantities';
import { inBatches } from '../../redis/batches';

/**
 * How an abort carries fields back on a server that evicts keys: it measures their values first, and reads and writes
 * each batch once that fits. Measuring adds a third script to the two of each batch, so other servers go without.
 */
export function carryingWithRoom(move: Move, pacer: Pacer, checkpoint: Checkpoint): Carry {
  return async (fields) => {
    const lengths = await move.valueLengths(fields);
    const measured = fields.map((field, at) => ({ field, bytes: field.length + Number(lengths[at]) }));
    for (const batch of inBatches(measured, ({ bytes }) => bytes)) {
      const load = { elements: batch.length, bytes: sum(batch.map(({ bytes }) => bytes)) };
      await pacer.sendWhenItFits(load, checkpoint, async () => {
        const answers = await move.answer(batch.map(({ field }) => field));
        await move.settle(answers);
      });
    }
  };
}
