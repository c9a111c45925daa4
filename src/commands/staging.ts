import { fenceStartOf } from '../collections/checks';
import type { Collection } from '../collections/collection';
import { deleteAfterLastRemoval } from '../collections/emptiness';
import type { FieldRequest } from '../collections/fields';
import type { Whereabouts } from '../collections/layout-cache';
import { followTtlChange, type TtlChange } from '../collections/life';
import type { LiveKey } from '../collections/live-key';
import type { FieldCommand } from '../collections/placement';
import { replyAfterUpgrade } from '../protocol/old-expiry';
import { onFence } from '../protocol/resting-scripts';
import { groupBy } from '../protocol/routes';
import { sum } from '../quantities';
import { inBatchesByCount } from '../redis/batches';
import { fanOutOver } from '../redis/fan-out';
import type { Reply, Shape } from '../redis/replies';
import { relaying } from '../redis/script';
import type { Staged, Staging } from './command';
import { normalized } from './replies';

// Translates calls on spread shards into commands that can go inside a MULTI.

/** Joins the replies to a call's batches into one. Each batch lists the indexes that its fields had in the call. */
function joinReplies(shape: Shape, batches: number[][], replies: Reply[]): Reply {
  if (replies.length === 1 || shape === 'status' || shape === 'boolean') return replies[0]!;
  if (shape === 'integer') return sum(replies as number[]);
  const items: Reply[] = [];
  for (const [batch, indexes] of batches.entries()) {
    const reply = replies[batch] as Reply[];
    for (const [offset, index] of indexes.entries()) items[index] = reply[offset]!;
  }
  return items;
}

/** Stages a command on fields. Those that go to the same shards share a piece, up to the size of a batch. */
export function fieldStaging(
  key: Collection,
  command: FieldCommand,
  shape: Shape,
  { fields, argsFor }: Omit<FieldRequest<unknown>, 'onReply'>,
): Staging {
  const stage = async (whereabouts: Whereabouts): Promise<Staged> => {
    const placement = key.placementIn(whereabouts);
    const routes = groupBy(fields.keys(), (index) => placement.routeOf(fields[index]!));
    const batches = routes.flatMap((route) => inBatchesByCount(route));
    const pieces = await fanOutOver(batches, (indexes) => {
      const batch = indexes.map((index) => fields[index]!);
      return placement.stage(command, batch, argsFor?.(indexes) ?? batch);
    });
    const finish = async (replies: Reply[]): Promise<Reply> => {
      const batchReplies = pieces.map((piece, at) => {
        const reply = piece.replyFrom ? piece.replyFrom(replies[at]!) : replies[at];
        return normalized(shape, reply);
      });
      if (command.effect === 'shrink' && whereabouts) await deleteAfterLastRemoval(whereabouts);
      return joinReplies(shape, batches, batchReplies);
    };
    return { pieces, finish };
  };
  return { fields, stage };
}

/** Stages a command that reads or changes a TTL. It must not be one that deletes the key, as a past time would. */
export function ttlStaging(key: LiveKey, change: TtlChange, replyIfAbsent: number): Staging {
  const stage = (whereabouts: Whereabouts): Promise<Staged> => {
    const layout = whereabouts!;
    const finish = async ([outcome]: Reply[]): Promise<Reply> => {
      const numbers = (outcome as Reply[]).map(Number);
      // The transaction has been applied, so it must not fail now. If this step does, the key's next user repeats it.
      await followTtlChange(key, layout, numbers).catch(() => undefined);
      return (await replyAfterUpgrade(layout, change.name)) ?? numbers[0]!;
    };
    const args = [fenceStartOf(layout), change.name, ...change.args];
    const piece = key.connection.pieceFor(relaying(onFence, change.name), [key.name], args);
    return Promise.resolve({ pieces: [piece], finish });
  };
  return { fields: [], stage, replyIfAbsent };
}
