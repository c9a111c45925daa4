import { hasCode, messageOf } from '../../errors';
import { explain, isTransient } from '../../redis/failures';
import { parseJson } from '../json-text';
import {
  type Command,
  createMarker,
  LISTED,
  type PartTtls,
  removeObject,
  storeOld,
  storeSplit,
} from './commands';
import { type HashFields, type Members, UNTYPED } from './members';
import { Partition } from './partition';
import { fillMissingParts, type OldForm, type Reading } from './reading';
import type { Change, Outcome, StoredObject } from './stored-object';

// How a migration rewrites one object in another form.

/**
 * The outcome for one object. 'done' means that it needed nothing. 'busy' means that old code changed it during every
 * attempt.
 */
export type Conversion =
  | { status: 'converted'; bytesByPart: Map<string, number> }
  | { status: 'done' | 'busy' }
  | { status: 'unconvertible'; reason: string };

export interface ConversionPlan {
  readonly commands: Command[];
  readonly members: Members;
}

/** Plans one object's conversion. Undefined if the object needs nothing. Throws if it cannot be converted exactly. */
export type Planner = (found: Reading, object: StoredObject) => Promise<ConversionPlan | undefined>;

const MAX_ATTEMPTS = 100;

function assertWhole(found: Reading, defaults: Members): void {
  const missing = fillMissingParts(found, defaults);
  if (missing !== undefined) throw new Error(`its ${missing} part is gone`);
}

/**
 * The TTL of each new part that is to have one: the least time that any of its fields had left in the old parts.
 * A migration never starts a TTL, since that would make stored data expire.
 */
async function inheritedTtls(
  object: StoredObject,
  from: Partition,
  to: Partition,
  ttlOf: PartTtls,
): Promise<Map<string, number>> {
  const ttls = new Map<string, number>();
  for (const part of to.parts) {
    if (ttlOf(part) === undefined) continue;
    const oldParts = to.fieldsOf(part)!.map((field) => from.partOf(field));
    const timesLeft = await Promise.all(oldParts.map((oldPart) => object.ownTimeLeft(oldPart)));
    const running = timesLeft.filter((ms) => ms >= 0);
    if (running.length > 0) ttls.set(part, Math.max(1, Math.min(...running)));
  }
  return ttls;
}

/** Plans to split an old object, or to split one anew that has another partition. */
export function toSplit(
  partition: Partition,
  hashFields: HashFields,
  defaults: Members,
  ttlOf: PartTtls,
): Planner {
  return async (found, object) => {
    const { form } = found;
    if (form === 'none' || form === partition) return undefined;
    assertWhole(found, defaults);
    if (found.hasFieldTtls) throw new Error('a field of it has a TTL of its own, which parts cannot keep');
    if (found.hasRepeats) throw new Error('it names a field twice');
    const members = await hashFields.typedExactly(found.members);
    for (const json of members.values()) {
      // This throws for a number that a reader would round.
      if (!json.startsWith(UNTYPED)) parseJson(json);
    }

    const isSplit = form instanceof Partition;
    const inherited = isSplit ? await inheritedTtls(object, form, partition, ttlOf) : undefined;
    const newTtlOf: PartTtls = (part) => {
      if (ttlOf(part) === undefined) return undefined;
      return inherited?.get(part) ?? Infinity;
    };
    const oldForm = isSplit ? (found.oldForm as OldForm | '') : form;
    const commands = [
      ...removeObject(form, partition),
      createMarker(partition, oldForm),
      ...storeSplit(partition, members, newTtlOf),
    ];
    return { members, commands };
  };
}

/** Plans to give a split object its old form back. `fallback` is for objects that never had one. */
export function toOld(fallback: OldForm, hashFields: HashFields, defaults: Members): Planner {
  return async (found) => {
    const { form, members } = found;
    if (!(form instanceof Partition)) return undefined;
    assertWhole(found, defaults);
    const oldForm = (found.oldForm as OldForm | '') || fallback;
    const storing = await storeOld(oldForm, members, hashFields);
    return { members, commands: [...removeObject(form, form), ...storing] };
  };
}

function bytesByPart(partition: Partition, members: Members): Map<string, number> {
  const bytes = new Map(partition.parts.map((part) => [part, 0]));
  for (const [field, json] of members) {
    const part = partition.partOf(field);
    bytes.set(part, bytes.get(part)! + Buffer.byteLength(field + json));
  }
  return bytes;
}

/** Decides when to call `write`, which stores an object with these members. A migration waits for free memory in it. */
export type WritePacer = (members: Members, write: () => Promise<Outcome>) => Promise<Outcome>;

/** Reads, plans and writes. Undefined if the object changed between the read and the write. */
async function attemptConversion(
  object: StoredObject,
  planner: Planner,
  dryRun: boolean,
  paceWrite: WritePacer,
): Promise<Conversion | undefined> {
  const found = await object.readAll({ withDigest: true });
  const plan = await planner(found, object).catch((error: unknown) => {
    throw isTransient(error) ? error : object.invalid('read', error);
  });
  if (!plan) return { status: 'done' };

  const { commands, members } = plan;
  if (!dryRun) {
    if (commands.includes(LISTED)) await object.listAsNew(await object.deadline());
    const { form, digest } = found;
    const change: Change = { expects: [form], digest, commands, keepsTtl: true, passesHold: true };
    const outcome = await paceWrite(members, () => object.write(change));
    if (outcome.status !== 'done') return undefined;
  }
  return { status: 'converted', bytesByPart: bytesByPart(object.family.partition, members) };
}

/** Rewrites one object atomically, keeping its TTL and any write that races it. `dryRun` only reads. */
export async function convert(
  object: StoredObject,
  planner: Planner,
  dryRun = false,
  paceWrite: WritePacer = (_, write) => write(),
): Promise<Conversion> {
  let hasLostARace = false;
  try {
    for (let attempt = 1; attempt <= MAX_ATTEMPTS; attempt++) {
      if (hasLostARace) await object.hold();
      const conversion = await attemptConversion(object, planner, dryRun, paceWrite);
      if (conversion) return conversion;
      hasLostARace = true;
    }
    return { status: 'busy' };
  } catch (error) {
    if (!hasCode(error, 'INVALID_VALUE', 'WRONG_TYPE')) throw explain(error, object.key, 'read');
    return { status: 'unconvertible', reason: messageOf((error as Error).cause ?? error) };
  } finally {
    if (hasLostARace) await object.releaseHold();
  }
}
