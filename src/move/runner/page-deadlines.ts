import { carriesFieldTtls } from '../../layout/manifest';
import { entryOf, markFieldTtls, NO_FIELD } from '../../protocol/field-ttls';
import { beginFreeing } from '../../protocol/freeing';
import type { Move } from '../../protocol/move';
import { tended } from '../../protocol/upkeep';
import { inBatches } from '../../redis/batches';
import type { Bytes } from '../../redis/bytes';
import { fieldsOf, type Page } from '../../redis/cursor-walk';
import { MoveChanged } from './supervisor';

async function deadlinesIn(move: Move, { shard, items }: Page): Promise<number[]> {
  const { slot, name } = move.sourceData(shard);
  const replies: number[][] = [];
  for (const fields of inBatches(fieldsOf(items, 2), (field) => field.length)) {
    replies.push(
      await move.key.connection.send(slot, 'HPEXPIRETIME', [name, 'FIELDS', fields.length, ...fields]),
    );
  }
  return replies.flat().map(Number);
}

/**
 * Makes the move carry per-field TTLs, and so free its source. It is for a hash that got its first such TTL after the
 * move was planned.
 */
async function beginCarryingTtls({ key, target }: Move): Promise<void> {
  await markFieldTtls(key);
  const layout = await tended(key);
  const { manifest } = layout;
  const isSameCopy = manifest.phase === 'copying' && !manifest.drains && manifest.target.id === target.id;
  if (isSameCopy && !manifest.frees) await beginFreeing(layout, manifest);
}

/**
 * Looks up the TTLs of a page's fields. The source is frozen, so they no longer change. If the move carries TTLs, it
 * returns the page with entries in place of values. If it does not and a field has a TTL, the move is changed to carry
 * them, and MoveChanged makes the runner start its pass again.
 */
export async function withDeadlines(move: Move, page: Page): Promise<Page> {
  const deadlines = await deadlinesIn(move, page);
  const carriesTtls = carriesFieldTtls(move.manifest);
  if (!carriesTtls && deadlines.some((deadline) => deadline >= 0)) {
    await beginCarryingTtls(move);
    throw new MoveChanged();
  }
  // A field that is gone has expired since the page was read.
  const items = deadlines.flatMap((deadline, at): Bytes[] => {
    const value = page.items[2 * at + 1]!;
    return deadline === NO_FIELD ? [] : [page.items[2 * at]!, carriesTtls ? entryOf(value, deadline) : value];
  });
  return { shard: page.shard, items };
}
