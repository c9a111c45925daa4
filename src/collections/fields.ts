import type { CollectionType } from '../protocol/collection-types';
import { groupBy } from '../protocol/routes';
import { BATCH_ELEMENTS, inBatches } from '../redis/batches';
import { type Bytes, NO_BYTES } from '../redis/bytes';
import type { Arg } from '../redis/command';
import { fanOutOver } from '../redis/fan-out';
import type { Attempt, Collection } from './collection';
import { type Element, type FieldCommand, fieldOf } from './placement';
import { scoreText } from './sorted/scores';

/** A command's fields, which may belong to many shards. */
export interface FieldRequest<Reply> {
  readonly fields: readonly Bytes[];
  /** Parallel to `fields`; counted against the size of a batch. */
  readonly values?: readonly Bytes[];
  /** All that follows the key, for the fields at these indexes. The default is the fields themselves. */
  readonly argsFor?: (indexes: number[]) => Arg[];
  /** Gets the reply to each batch, with the indexes of its fields. */
  readonly onReply: (reply: Reply, indexes: number[]) => void;
}

/**
 * Sends one command per route and batch. Called again after a refusal, it sends only what was not applied.
 * With at most BATCH_ELEMENTS routes, each route's first batch is sent before it returns.
 */
export function fieldSender<Reply>(command: FieldCommand, request: FieldRequest<Reply>): Attempt<unknown> {
  const { fields, values, argsFor, onReply } = request;
  const isApplied = new Uint8Array(fields.length);
  const bytesAt = (index: number): number => fields[index]!.length + (values?.[index]!.length ?? 0);
  return (placement) => {
    const pending = [...fields.keys()].filter((index) => !isApplied[index]);
    const routes = groupBy(pending, (index) => placement.routeOf(fields[index]!));
    // One route's batches go in order, so that the last value given for a field wins.
    const sendRoute = async (route: number[]): Promise<void> => {
      for (const indexes of inBatches(route, bytesAt)) {
        const batch = indexes.map((index) => fields[index]!);
        const reply = await placement.apply<Reply>(command, batch, argsFor?.(indexes) ?? batch);
        for (const index of indexes) isApplied[index] = 1;
        onReply(reply, indexes);
      }
    };
    const inFlight = fields.length <= BATCH_ELEMENTS ? BATCH_ELEMENTS : undefined;
    return fanOutOver(routes, sendRoute, inFlight);
  };
}

/** Runs a command on any number of fields, through any change of layout. */
export async function onFields<Reply>(
  collection: Collection,
  command: FieldCommand,
  request: FieldRequest<Reply>,
): Promise<void> {
  if (request.fields.length > 0) await collection.run(command.effect, fieldSender(command, request));
}

/** As `onFields`, for a command whose reply is a count. Resolves to the sum. */
async function countOn(
  collection: Collection,
  command: FieldCommand,
  request: Omit<FieldRequest<number>, 'onReply'>,
): Promise<number> {
  let total = 0;
  const onReply = (count: number): void => {
    total += Number(count);
  };
  await onFields(collection, command, { ...request, onReply });
  return total;
}

/** Resolves to how many were new. */
export function addElements(collection: Collection, elements: readonly Element[]): Promise<number> {
  const { type } = collection;
  return countOn(
    collection,
    { name: type.add, effect: 'grow' },
    {
      fields: elements.map(fieldOf),
      values: elements.map(([, value]) => value),
      argsFor: (indexes) => indexes.flatMap((at) => type.addArgs(...elements[at]!)),
    },
  );
}

/** Resolves to how many were there. */
export function removeFields(collection: Collection, fields: readonly Bytes[]): Promise<number> {
  return countOn(collection, { name: collection.type.remove, effect: 'shrink' }, { fields });
}

/** Reads one item of a reply to SMISMEMBER, HMGET or ZMSCORE. */
function valueIn(item: Bytes | number | null, { name }: CollectionType): Bytes | null {
  if (name === 'set') return Number(item) === 1 ? NO_BYTES : null;
  return item === null ? null : scoreText(item);
}

/** Each field's value, or null. `onValues` may throw to stop a read that has grown too large. */
export async function valuesOf(
  collection: Collection,
  fields: readonly Bytes[],
  onValues?: (values: (Bytes | null)[]) => void,
): Promise<(Bytes | null)[]> {
  const { type } = collection;
  const replyFrom = (found: (Bytes | null)[]): unknown[] =>
    type.name === 'set' ? found.map((value) => Number(value !== null)) : found;
  const values = new Array<Bytes | null>(fields.length);
  const onReply = (reply: (Bytes | number | null)[], indexes: number[]): void => {
    const batch = reply.map((item) => valueIn(item, type));
    for (const [at, index] of indexes.entries()) values[index] = batch[at]!;
    onValues?.(batch);
  };
  await onFields(collection, { name: type.fetch, effect: 'read', replyFrom }, { fields, onReply });
  return values;
}
