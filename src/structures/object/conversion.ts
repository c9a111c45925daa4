import { KeyshardError, messageOf } from '../../errors';
import { sum } from '../../quantities';
import { explain, isTransient } from '../../redis/failures';
import { parseJson } from '../json-text';
import { createMarker, LISTED, type PartTtls, removeObject, storeOld, storeSplit } from './commands';
import { type HashFields, type Members, UNTYPED } from './members';
import { Partition } from './partition';
import { fillMissingParts, type OldForm, type Reading } from './reading';
import type { Command, Outcome, StoredObject } from './stored-object';

/** `done` includes an object that needs nothing. `busy` is one that old code never stops changing. */
export type Conversion =
  | { status: 'converted'; bytesByPart: Map<string, number> }
  | { status: 'done' | 'busy' }
  | { status: 'unconvertible'; reason: string };

export interface ConversionPlan {
  readonly commands: Command[];
  readonly members: Members;
}

/** Undefined if the object needs nothing. Throws if it cannot be converted exactly. */
export type Planner = (found: Reading, object: StoredObject) => Promise<ConversionPlan | undefined>;

const MAX_ATTEMPTS = 100;

function assertWhole(found: Reading, defaults: Members): void {
  const missing = fillMissingParts(found, defaults);
  if (missing !== undefined) throw new Error(`its ${missing} part is gone`);
}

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
    for (const json of members.values()) if (!json.startsWith(UNTYPED)) parseJson(json);

    // A part keeps the time that its fields had left. A migration never starts a TTL: that would make stored data expire.
    const timeLeft = new Map<string, number>();
    for (const part of form instanceof Partition
      ? partition.parts.filter((name) => ttlOf(name) !== undefined)
      : []) {
      const left = await Promise.all(
        partition.fieldsOf(part)!.map((field) => object.ownTimeLeft((form as Partition).partOf(field))),
      );
      if (left.some((ms) => ms >= 0)) {
        timeLeft.set(part, Math.max(1, Math.min(...left.filter((ms) => ms >= 0))));
      }
    }
    const marker = createMarker(
      partition,
      form instanceof Partition ? (found.oldForm as OldForm | '') : form,
    );
    return {
      members,
      commands: [
        ...removeObject(form, partition),
        marker,
        ...storeSplit(partition, members, (part) => ttlOf(part) && (timeLeft.get(part) ?? Infinity)),
      ],
    };
  };
}

/** `fallback` is for objects that never had an old form. */
export function toOld(fallback: OldForm, hashFields: HashFields, defaults: Members): Planner {
  return async (found) => {
    const { form, members } = found;
    if (!(form instanceof Partition)) return undefined;
    assertWhole(found, defaults);
    const oldForm = (found.oldForm as OldForm | '') || fallback;
    return {
      members,
      commands: [...removeObject(form, form), ...(await storeOld(oldForm, members, hashFields))],
    };
  };
}

function bytesByPart(partition: Partition, members: Members): Map<string, number> {
  const bytesIn = (part: string): number =>
    sum(
      [...members]
        .filter(([field]) => partition.partOf(field) === part)
        .map(([field, json]) => Buffer.byteLength(field + json)),
    );
  return new Map(partition.parts.map((part) => [part, bytesIn(part)]));
}

/** Sends the write of an object with these members, when it sees fit. */
export type WriteGate = (members: Members, write: () => Promise<Outcome>) => Promise<Outcome>;

/** Rewrites one object atomically, keeping its TTL and any write that races it. `dryRun` only reads. */
export async function convert(
  object: StoredObject,
  planner: Planner,
  dryRun = false,
  gate: WriteGate = (_, write) => write(),
): Promise<Conversion> {
  let attempt = 1;
  try {
    for (; attempt <= MAX_ATTEMPTS; attempt++) {
      if (attempt > 1) await object.hold();
      const found = await object.readAll(true);
      const plan = await planner(found, object).catch((error: unknown) => {
        throw isTransient(error) ? error : object.invalid('read', error);
      });
      if (!plan) return { status: 'done' };
      const change = {
        expects: [found.form],
        digest: found.digest,
        commands: plan.commands,
        keepsTtl: true,
        passesHold: true,
      };
      if (!dryRun && plan.commands.includes(LISTED)) await object.listAsNew(await object.deadline());
      if (dryRun || (await gate(plan.members, () => object.write(change))).status === 'done') {
        return { status: 'converted', bytesByPart: bytesByPart(object.family.partition, plan.members) };
      }
    }
    return { status: 'busy' };
  } catch (error) {
    if (!(error instanceof KeyshardError) || !['INVALID_VALUE', 'WRONG_TYPE'].includes(error.code)) {
      throw explain(error, object.key, 'read');
    }
    return {
      status: 'unconvertible',
      reason: messageOf(error.cause ?? error),
    };
  } finally {
    if (attempt > 1) await object.release();
  }
}
