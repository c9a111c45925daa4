import { randomBytes } from 'node:crypto';
import { KeyshardError } from '../errors';
import { KIND_OF } from '../layout/kinds';
import { restsOnPlain } from '../layout/manifest';
import { KeyNames } from '../layout/names';
import { withLock } from '../pacing/lock';
import { typedScript } from '../protocol/lua';
import { inBatches } from '../redis/batches';
import { quoted } from '../redis/quoting';
import { Collection } from './collection';
import { addElements, removeFields, valuesOf } from './fields';
import { changeTtl, removeKey } from './life';
import { LiveKey } from './live-key';
import { type Element, fieldOf } from './placement';
import { Scan } from './scan';

// The commands that end in STORE. Their result is gathered in a *draft*, a plain key beside the destination.

/** A draft's TTL, so that one which a killed caller leaves goes by itself. */
const DRAFT_MS = 600_000;

/**
 * Adds to a draft, unless it has lost elements.
 * KEYS: 1 the draft.
 * ARGV: 1 how many elements it must have, 2 a command, 3… what follows its key.
 * Reply: its new length, or nil if it had too few.
 */
const extend = typedScript(
  'grows',
  `if redis.call(LENGTH, KEYS[1]) < tonumber(ARGV[1]) then return false end
command(KEYS[1], 2)
redis.call('PEXPIRE', KEYS[1], ${DRAFT_MS})
return redis.call(LENGTH, KEYS[1])`,
);

/**
 * Replaces a plain destination by the draft.
 * KEYS: 1 the destination, 2 the draft.
 * ARGV: 1 how many elements the draft must have.
 * Reply: 1 if it is in place, 0 if the destination is sharded, nil if the draft is gone.
 */
const putInPlace = typedScript(
  'frees',
  KIND_OF,
  `if redis.call(LENGTH, KEYS[2]) < tonumber(ARGV[1]) then return false end
if kindOf(KEYS[1]) == 'sharded key' then return 0 end
redis.call('UNLINK', KEYS[1])
if ARGV[1] ~= '0' then
  redis.call('RENAME', KEYS[2], KEYS[1])
  redis.call('PERSIST', KEYS[1])
end
return 1`,
);

/** A result that is gathered on the server, beside its destination, which may be one of its operands. */
class Draft {
  size = 0;
  readonly collection: Collection;
  private readonly slot: number;

  constructor(private readonly destination: Collection) {
    const { connection, name, type } = destination;
    const names = new KeyNames(name);
    this.slot = names.slot;
    this.collection = new Collection(
      connection,
      names.companion(`draft.${randomBytes(6).toString('hex')}`),
      type,
    );
  }

  async add(elements: Element[]): Promise<void> {
    const { connection, name, type } = this.collection;
    for (const batch of inBatches(elements, ([member]) => member.length)) {
      const args = [this.size, type.add, ...batch.flatMap((element) => type.addArgs(...element))];
      const size = await connection.run(extend(type), this.slot, [name], args);
      if (size === null) throw this.lost();
      this.size = Number(size);
    }
  }

  /** Puts the draft in the destination's place. Resolves to false instead if the destination is sharded. */
  async rename(): Promise<boolean> {
    const { connection, name, type } = this.collection;
    const keys = [this.destination.name, name];
    const reply = await connection.run(putInPlace(type), this.slot, keys, [this.size]);
    if (reply === null) throw this.lost();
    return Number(reply) === 1;
  }

  /** Makes the destination equal to the draft, in batches. It adds first and removes after, so that a member which stays is never missing. */
  async copy(): Promise<void> {
    const { collection, destination } = this;
    const assertWhole = async (): Promise<void> => {
      await collection.connection.call('PEXPIRE', collection.name, DRAFT_MS);
      if ((await collection.length()) < this.size) throw this.lost();
    };
    for await (const page of new Scan(collection).pages()) {
      await addElements(destination, page);
      await assertWhole();
    }
    for await (const page of new Scan(destination).pages()) {
      const members = page.map(fieldOf);
      const inDraft = await valuesOf(collection, members);
      await assertWhole();
      const unwanted = members.filter((_, at) => inDraft[at] === null);
      await removeFields(destination, unwanted);
    }
  }

  private lost(): KeyshardError {
    return new KeyshardError(
      'UNAVAILABLE',
      `The result for ${quoted(this.destination.name)} was evicted or lost before it was stored. Try again.`,
    );
  }
}

async function replaceWithDraft(destination: Collection, draft: Draft): Promise<void> {
  const key = new LiveKey(destination.connection, destination.name);
  const { manifest, keyType } = await key.reload();
  if (draft.size === 0) {
    await removeKey(key);
    return;
  }
  const isSharded = !restsOnPlain(manifest);
  const staysSharded = isSharded && manifest.type === destination.type.name;
  if (staysSharded) await changeTtl(key, { name: 'PERSIST', args: [] });
  else if (isSharded) await removeKey(key);

  const becomesSharded = !isSharded && keyType === 'none' && destination.creation !== undefined;
  const wasRenamed = !staysSharded && !becomesSharded && (await draft.rename());
  if (!wasRenamed) await draft.copy();
}

/**
 * Replaces `destination`, whatever it holds, and resolves to its new size. A plain key is replaced in one
 * step. A sharded key stays sharded, and is changed in batches.
 */
export async function store(
  destination: Collection,
  fill: (add: (elements: Element[]) => Promise<void>) => Promise<void>,
): Promise<number> {
  const { connection, name } = destination;
  const draft = new Draft(destination);
  try {
    await fill((elements) => draft.add(elements));
    // Two at once would each remove the other's members.
    const lock = new KeyNames(name).companion('store');
    await withLock(connection, lock, () => replaceWithDraft(destination, draft));
    return draft.size;
  } finally {
    await connection.call('UNLINK', draft.collection.name).catch(() => undefined);
  }
}
