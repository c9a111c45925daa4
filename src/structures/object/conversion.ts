import { KeyshardError, messageOf } from '../../errors';
import { sum } from '../../format';
import { parseJson } from '../json-text';
import { createMarker, removeObject, storeOld, storeSplit } from './commands';
import { type HashFields, type Members, UNTYPED } from './members';
import { Partition } from './partition';
import type { Command, Found, OldForm, StoredObject } from './stored-object';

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
export type Planner = (found: Found) => Promise<ConversionPlan | undefined>;

const MAX_ATTEMPTS = 100;

function assertWhole({ missingParts }: Found): void {
  if (missingParts.length > 0) throw new Error(`its ${missingParts.join(' and ')} part is gone`);
}

export function toSplit(partition: Partition, hashFields: HashFields): Planner {
  return async (found) => {
    const { form } = found;
    if (form === 'none' || form === partition) return undefined;
    assertWhole(found);
    if (found.hasRepeats) throw new Error('it names a field twice');
    const members = await hashFields.typed(found.members, false);
    for (const json of members.values()) if (!json.startsWith(UNTYPED)) parseJson(json);
    const marker = createMarker(
      partition,
      form instanceof Partition ? (found.oldForm as OldForm | '') : form,
    );
    // Part TTLs start with the next `set`: a migration must not make stored data expire.
    return {
      members,
      commands: [
        ...removeObject(form, partition),
        marker,
        ...storeSplit(partition, members, () => undefined),
      ],
    };
  };
}

/** `fallback` is for objects that never had an old form. */
export function toOld(fallback: OldForm, hashFields: HashFields, defaults: Members): Planner {
  return async (found) => {
    const { form, members } = found;
    if (!(form instanceof Partition)) return undefined;
    const missingParts = found.missingParts.filter(
      (part) => !form.fieldsOf(part)?.every((field) => defaults.has(field)),
    );
    assertWhole({ ...found, missingParts });
    for (const field of found.missingParts.flatMap((part) => form.fieldsOf(part)!))
      members.set(field, defaults.get(field)!);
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

/** Rewrites one object atomically, keeping its TTL and any write that races it. `dryRun` only reads. */
export async function convert(object: StoredObject, planner: Planner, dryRun = false): Promise<Conversion> {
  let attempt = 1;
  try {
    for (; attempt <= MAX_ATTEMPTS; attempt++) {
      if (attempt > 1) await object.hold();
      const found = await object.readAll(!dryRun);
      const plan = await planner(found).catch((error: unknown) =>
        Promise.reject(object.invalid('read', error)),
      );
      if (!plan) return { status: 'done' };
      const change = {
        expects: [found.form],
        digest: found.digest,
        commands: plan.commands,
        keepsTtl: true,
        passesHold: true,
      };
      if (dryRun || (await object.write(change)).status === 'done') {
        return { status: 'converted', bytesByPart: bytesByPart(object.family.partition, plan.members) };
      }
    }
    return { status: 'busy' };
  } catch (error) {
    if (!(error instanceof KeyshardError) || !['INVALID_VALUE', 'WRONG_TYPE'].includes(error.code))
      throw error;
    return {
      status: 'unconvertible',
      reason: messageOf(error.cause ?? 'it is neither a JSON string nor a hash of up to 10,000 fields'),
    };
  } finally {
    if (attempt > 1) await object.release();
  }
}
