import { collect, type Combination, combine, inScoreOrder, type Operation } from '../collections/algebra';
import { spellAsServer } from '../collections/sorted/spelling';
import { Collection } from '../collections/collection';
import { reloadLayout } from '../collections/layout-cache';
import { flatInSlices } from '../collections/in-slices';
import { onlyOnMemory } from '../collections/read-all';
import { store } from '../collections/store';
import { restsOnPlain } from '../layout/manifest';
import { type CollectionType, SET, SORTED_SET } from '../protocol/collection-types';
import type { Bytes } from '../redis/bytes';
import type { Keyword } from '../redis/command';
import { fanOutOver } from '../redis/fan-out';
import type { Shape } from '../redis/replies';
import { type Call, type Caller, checkSize, collectionAt } from './command';
import { type NativeForm, nativeOr } from './native-if-small';

// Calls that take the union, intersection or difference of sets or sorted sets, and return, count or store it.

/** What a command asks to have combined, and how. */
export interface Algebra {
  /** The type of the result. */
  readonly type: CollectionType;
  readonly operation: Operation;
  /** The operands. */
  readonly keys: Bytes[];
  readonly weights?: number[];
  readonly aggregate?: Combination['aggregate'];
  /** For a call that returns the result: each member comes with its score. */
  readonly withScores?: boolean;
}

/**
 * Opens an operand of a command on `type`. A sorted-set command takes sets too, so the key's real type is looked up.
 */
async function operandAt({ connection }: Caller, key: Bytes, type: CollectionType): Promise<Collection> {
  if (type === SET) return new Collection(connection, key, SET);
  const { manifest, keyType } = await reloadLayout(connection, key);
  const storedType = restsOnPlain(manifest) ? keyType : manifest.type;
  return new Collection(connection, key, storedType === 'set' ? SET : type);
}

async function combinationOf(
  caller: Caller,
  { type, operation, keys, weights, aggregate }: Algebra,
): Promise<Combination> {
  const collections = await fanOutOver(keys, (key) => operandAt(caller, key, type));
  return {
    operation,
    aggregate,
    operands: collections.map((collection, at) => ({ collection, weight: weights?.[at] ?? 1 })),
  };
}

function shapeOfResult({ type, withScores }: Algebra): Shape {
  if (type === SET) return 'members';
  return withScores ? 'scored' : 'texts';
}

/** A call that returns the result, as SUNION does. */
export function readCall(caller: Caller, name: Keyword, args: Bytes[], algebra: Algebra): Call {
  const { type, keys, operation, withScores = false } = algebra;
  const inSteps = async (): Promise<Bytes[]> => {
    const combination = await combinationOf(caller, algebra);
    const elements = await collect(combination, caller.limit);
    if (withScores) await spellAsServer(combination.operands[0]!.collection, elements);
    const items = await flatInSlices(type === SET ? elements : await inScoreOrder(elements), withScores);
    checkSize(caller, shapeOfResult(algebra), items);
    return items;
  };
  const form: NativeForm = { name, args, keys, effect: 'read', costsLike: operation };
  return nativeOr(caller, form, shapeOfResult(algebra), inSteps);
}

/** A call that counts an intersection, as SINTERCARD does. It stops at `most`, unless that is 0. */
export function countCall(
  caller: Caller,
  name: Keyword,
  args: Bytes[],
  algebra: Algebra,
  most: number,
): Call {
  const inSteps = async (): Promise<number> => {
    const combination = await combinationOf(caller, algebra);
    // A scan may repeat a member, so the members are collected rather than only counted.
    const members = await collect(combination, onlyOnMemory(caller.limit.memory), most || Infinity);
    return members.length;
  };
  const form: NativeForm = { name, args, keys: algebra.keys, effect: 'read', costsLike: 'inter' };
  return nativeOr(caller, form, 'integer', inSteps);
}

/** A call that stores the result at the key in its first argument, as SUNIONSTORE does. */
export function storeCall(caller: Caller, name: Keyword, args: Bytes[], algebra: Algebra): Call {
  const destination = args[0]!;
  const inSteps = (): Promise<number> =>
    store(collectionAt(caller, destination, algebra.type), async (add) => {
      const combination = await combinationOf(caller, algebra);
      for await (const page of combine(combination)) await add(page);
    });
  const form: NativeForm = {
    name,
    args,
    keys: [destination, ...algebra.keys],
    effect: 'grow',
    costsLike: algebra.operation,
    destination: { index: 0, type: algebra.type },
  };
  return nativeOr(caller, form, 'integer', inSteps);
}

/**
 * A sorted-set call whose options are bad. It fails with `error`, unless an operand has the wrong type: Redis checks
 * the operands before it reads the options, so that error comes first.
 */
export function failingAfterTypeCheck(caller: Caller, keys: Bytes[], error: Error): Call {
  const checkType = async (key: Bytes): Promise<void> => {
    const operand = await operandAt(caller, key, SORTED_SET);
    await operand.length();
  };
  const run = async (): Promise<never> => {
    await fanOutOver(keys, checkType);
    throw error;
  };
  const words = ['BADOPTIONS', error.message, ...keys] as Bytes[];
  return { shape: 'status', run, translate: () => Promise.resolve({ words }) };
}
