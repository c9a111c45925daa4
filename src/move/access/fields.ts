import { inBatches } from '../../redis/batches';
import type { Bytes } from '../../redis/bytes';
import type { Arg, Keyword } from '../../redis/command';
import { fanOutOver } from '../../redis/fan-out';
import { Move } from '../protocol/move';
import { groupBy } from '../protocol/routes';
import type { Collection } from './collection';
import type { Placement } from './placement';

/** A Redis command on some fields of a collection. */
export type FieldCommand =
  | {
      readonly name: Keyword;
      readonly effect: 'read';
      /** What Redis would reply, given the fields' values. Used during a move. */
      readonly replyFrom: (values: (Bytes | null)[]) => unknown;
    }
  | { readonly name: Keyword; readonly effect: 'grow' | 'shrink' };

function apply<Reply>(
  placement: Placement,
  command: FieldCommand,
  fields: Bytes[],
  args: readonly Arg[],
): Promise<Reply> {
  const grows = command.effect === 'grow';
  if (!(placement instanceof Move))
    return placement.send(placement.routeOf(fields[0]!), command.name, args, grows);
  return placement
    .answer(fields)
    .then((answers) =>
      command.effect === 'read'
        ? (placement.read(answers).then(command.replyFrom) as Promise<Reply>)
        : placement.write<Reply>(answers, { name: command.name, grows }, args),
    );
}

/** `args` is all that follows the key. */
export function onField<Reply>(
  collection: Collection,
  command: FieldCommand,
  field: Bytes,
  args: readonly Arg[] = [field],
): Promise<Reply> {
  return collection.run(command.effect, (placement) => apply<Reply>(placement, command, [field], args));
}

export interface ManyFields<Reply> {
  readonly fields: readonly Bytes[];
  /** Parallel to `fields`; counted against the size of a batch. */
  readonly values?: readonly Bytes[];
  /** All that follows the key, for the fields at these indexes. The default is the fields themselves. */
  readonly argsFor?: (indexes: number[]) => Arg[];
  readonly onReply: (reply: Reply, indexes: number[]) => void;
}

/** One command per shard and batch. After a refusal, only the batches that were not applied are sent again. */
export async function onFields<Reply>(
  collection: Collection,
  command: FieldCommand,
  request: ManyFields<Reply>,
): Promise<void> {
  const { fields, values, argsFor, onReply } = request;
  if (fields.length === 0) return;
  const isApplied = new Uint8Array(fields.length);
  const bytesAt = (index: number): number => fields[index]!.length + (values?.[index]!.length ?? 0);

  await collection.run(command.effect, (placement) => {
    const pending = [...fields.keys()].filter((index) => !isApplied[index]);
    const routes = groupBy(pending, (index) => placement.routeOf(fields[index]!));
    // One route's batches go in order, so that the last value given for a field wins.
    return fanOutOver(routes, async (route) => {
      for (const indexes of inBatches(route, bytesAt)) {
        const batch = indexes.map((index) => fields[index]!);
        const reply = await apply<Reply>(placement, command, batch, argsFor?.(indexes) ?? batch);
        for (const index of indexes) isApplied[index] = 1;
        onReply(reply, indexes);
      }
    });
  });
}

/** For commands that reply with a count. */
export async function countOnFields(
  collection: Collection,
  command: FieldCommand,
  request: Omit<ManyFields<number>, 'onReply'>,
): Promise<number> {
  let total = 0;
  await onFields<number>(collection, command, { ...request, onReply: (count) => (total += Number(count)) });
  return total;
}

/** For commands that reply with one item per field. */
export async function itemsOnFields<Item>(
  collection: Collection,
  command: FieldCommand,
  fields: readonly Bytes[],
): Promise<Item[]> {
  const items = new Array<Item>(fields.length);
  const onReply = (reply: Item[], indexes: number[]): void =>
    indexes.forEach((index, at) => (items[index] = reply[at]!));
  await onFields(collection, command, { fields, onReply });
  return items;
}
