import { restsOnPlain } from '../layout/manifest';
import { KeyNames } from '../layout/names';
import { withLock } from '../pacing/lock';
import { inBatches } from '../redis/batches';
import type { Bytes } from '../redis/bytes';
import type { Connection } from '../redis/connection';
import { Collection } from './collection';
import { Draft, type Placing } from './draft';
import { addElements, removeFields, valuesOf } from './fields';
import { changeTtl, removeKey, typeOfKey } from './life';
import { LiveKey } from './live-key';
import { type Element, fieldOf } from './placement';
import { Scan } from './scan';
import { addEntries, hasDeadline, withEntries } from './timed-fields';

// The commands that replace a key by their result, as those that end in STORE do. The result is gathered in a draft.

export interface StoreOptions extends Placing {
  /** For a hash: its elements have entries in place of values, and so keep their TTLs. */
  readonly hasEntries?: boolean;
}

function bytesIn([field, value]: Element): number {
  return field.length + value.length;
}

/** Makes the destination equal to the draft, in batches. It adds first and removes after, so that a member which stays is never missing. */
async function copyDraft(draft: Draft, destination: Collection): Promise<void> {
  const drafted = new Collection(destination.connection, draft.name, destination.type);
  for await (const page of new Scan(drafted).pages()) {
    if (draft.mayShrink) await addEntries(destination, await withEntries(drafted, page));
    else await addElements(destination, page);
    await draft.assertWhole();
  }
  for await (const page of new Scan(destination).pages()) {
    const members = page.map(fieldOf);
    const inDraft = await valuesOf(drafted, members);
    await draft.assertWhole();
    const unwanted = members.filter((_, at) => inDraft[at] === null);
    await removeFields(destination, unwanted);
  }
}

/** Resolves to false if the destination had to be absent, and was not. */
async function replaceWithDraft(destination: Collection, draft: Draft, placing: Placing): Promise<boolean> {
  const key = new LiveKey(destination.connection, destination.name);
  const { manifest, keyType } = await key.reload();
  const isSharded = !restsOnPlain(manifest);
  if (placing.ifAbsent && (await typeOfKey(key)) !== 'none') return false;
  if (draft.size === 0) {
    await removeKey(key);
    return true;
  }
  const staysSharded = isSharded && manifest.type === destination.type.name;
  if (staysSharded) await changeTtl(key, { name: 'PERSIST', args: [] });
  else if (isSharded) await removeKey(key);

  const becomesSharded = !isSharded && keyType === 'none' && destination.creation !== undefined;
  if (!staysSharded && !becomesSharded) {
    const outcome = await draft.putInPlace(placing);
    // Another client has made the destination sharded since it was looked at.
    if (outcome === 'sharded') return replaceWithDraft(destination, draft, placing);
    return outcome === 'placed';
  }
  await copyDraft(draft, destination);
  if (placing.deadline !== undefined) {
    await changeTtl(key, { name: 'PEXPIREAT', args: [String(placing.deadline) as Bytes] });
  }
  return true;
}

/**
 * Replaces `destination`, whatever it holds, and resolves to its new size, or to 0 if it was left as it was. A plain key
 * is replaced in one step. A sharded key stays sharded, and is changed in batches.
 */
export async function store(
  destination: Collection,
  fill: (add: (elements: Element[]) => Promise<void>) => Promise<void>,
  options: StoreOptions = {},
): Promise<number> {
  const { connection, name, type } = destination;
  const draft = new Draft(connection, name, type.length);
  const add = async (elements: Element[]): Promise<void> => {
    draft.mayShrink ||= options.hasEntries === true && elements.some(hasDeadline);
    for (const batch of inBatches(elements, bytesIn)) {
      const args = batch.flatMap((element) => type.addArgs(...element));
      await draft.add(options.hasEntries ? 'ENTRIES' : type.add, args);
    }
  };
  try {
    await fill(add);
    // Two stores into one key at the same time would each remove the other's members.
    const lock = new KeyNames(name).companion('store');
    const isStored = await withLock(connection, lock, () => replaceWithDraft(destination, draft, options));
    return isStored ? draft.size : 0;
  } finally {
    await draft.discard();
  }
}

/** Replaces a key of any type or layout by a list. */
export async function storeList(connection: Connection, name: Bytes, items: Bytes[]): Promise<void> {
  const draft = new Draft(connection, name, 'LLEN');
  try {
    for (const batch of inBatches(items, (item) => item.length)) await draft.add('RPUSH', batch);
    while ((await draft.putInPlace()) === 'sharded') await removeKey(new LiveKey(connection, name));
  } finally {
    await draft.discard();
  }
}
