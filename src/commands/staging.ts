import { fenceStartOf } from '../collections/checks';
import type { Collection } from '../collections/collection';
import { deleteIfEmptied } from '../collections/emptiness';
import type { FieldRequest } from '../collections/fields';
import type { Whereabouts } from '../collections/layout-cache';
import { followTtlChange, type TtlChange } from '../collections/life';
import type { LiveKey } from '../collections/live-key';
import type { FieldCommand } from '../collections/placement';
import { destination } from '../layout/manifest';
import { onFence, onFenceByEmptiness } from '../protocol/resting-scripts';
import { groupBy } from '../protocol/routes';
import { sum } from '../quantities';
import { inBatches } from '../redis/batches';
import { fanOutOver } from '../redis/fan-out';
import { type Piece, scriptPiece } from '../redis/script';
import type { Reply, Shape, Staging, When } from './command';
import { normalized } from './replies';

// Turns calls on sharded keys into commands that can go inside a MULTI.

export interface Staged {
  readonly pieces: readonly Piece[];
  /** From the pieces' replies, once the transaction has run. */
  finish(replies: Reply[]): Promise<Reply>;
}

/** One piece for each route and batch. */
export function fieldStaging(
  key: Collection,
  command: FieldCommand,
  shape: Shape,
  { fields, argsFor }: Omit<FieldRequest<unknown>, 'onReply'>,
): Staging {
  const stage = async (whereabouts: Whereabouts): Promise<Staged> => {
    const placement = key.placementIn(whereabouts);
    const batches = groupBy(fields.keys(), (index) => placement.routeOf(fields[index]!)).flatMap((route) => [
      ...inBatches(route, () => 0),
    ]);
    const pieces = await fanOutOver(batches, (indexes) => {
      const batch = indexes.map((index) => fields[index]!);
      return placement.stage(command, batch, argsFor?.(indexes) ?? batch);
    });
    const finish = async (replies: Reply[]): Promise<Reply> => {
      const own = pieces.map((piece, at) =>
        normalized(shape, piece.replyFrom ? piece.replyFrom(replies[at]!) : replies[at]),
      );
      if (command.effect === 'shrink' && whereabouts) await deleteIfEmptied(whereabouts);
      if (own.length === 1 || shape === 'status') return own[0]!;
      if (shape === 'integer') return sum(own as number[]);
      const items: Reply[] = [];
      batches.forEach((indexes, at) =>
        indexes.forEach((index, offset) => (items[index] = (own[at] as Reply[])[offset]!)),
      );
      return items;
    };
    return { pieces, finish };
  };
  return { fields, stage };
}

/** For a command that reads or changes a TTL, and cannot delete the key. */
export function ttlStaging(key: LiveKey, change: TtlChange, replyIfAbsent: number): Staging {
  const stage = (whereabouts: Whereabouts, when: When): Promise<Staged> => {
    const layout = whereabouts!;
    if (when === 'never') {
      return Promise.resolve({ pieces: [], finish: () => Promise.resolve(replyIfAbsent) });
    }
    const finish = async ([outcome]: Reply[]): Promise<Reply> => {
      const numbers = (outcome as Reply[]).map(Number);
      if (numbers.length === 0) return replyIfAbsent;
      // The transaction has been applied, and whoever next uses the key does what fails here.
      await followTtlChange(key, layout, numbers).catch(() => undefined);
      return numbers[0]!;
    };
    const args = [fenceStartOf(layout), change.name, ...change.args];
    if (when === 'always') {
      return Promise.resolve({ pieces: [scriptPiece(onFence, [key.name], args)], finish });
    }
    const home = destination(layout.manifest)!;
    const shards = layout.key.names.dataKeys(home);
    const piece = scriptPiece(
      onFenceByEmptiness,
      [key.name, ...shards],
      [...args, Number(when === 'if empty')],
    );
    return Promise.resolve({ pieces: [piece], finish });
  };
  return { fields: [], stage };
}
