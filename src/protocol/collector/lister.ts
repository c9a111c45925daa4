import { LRUCache } from 'lru-cache';
import type { Bytes } from '../../redis/bytes';
import { isTransient } from '../../redis/failures';
import { atMost } from '../../waiting';
import { type Appointment, memberOf, nextLook, type Subject } from './entries';
import type { KeyIndex } from './key-index';
import { LINGER_MS } from './looks';
import { isDenial, type Setbacks } from './setbacks';

/**
 * A key in use is listed again this often. That tells the collector that the key is not idle, and mends an evicted
 * index.
 */
const RELIST_MS = 3_600_000;
/**
 * The longest that a call waits for a listing. The index may be on another node, whose failure must not hold up the
 * call.
 */
const LISTING_WAIT_MS = 250;
const MOST_REMEMBERED = 10_000;

/** What a client last knew of a key that it has listed. */
interface Sighting {
  /** Differs when the key has been made anew. */
  readonly life: string;
  readonly deadline: number | null;
}

/** Keeps the index true to what one client makes and sees. None of its methods rejects. */
export class Lister {
  /** Set on the collector's own connection, where each look moves its entry itself. */
  isOff = false;
  private readonly sightings = new LRUCache<Bytes, Sighting>({
    maxSize: MOST_REMEMBERED,
    sizeCalculation: () => 1,
    ttl: RELIST_MS,
  });
  /** Entries that could not be written, by their member. */
  private readonly unwritten = new Map<Bytes, () => Promise<unknown>>();

  constructor(
    private readonly index: KeyIndex,
    private readonly setbacks: Setbacks,
  ) {}

  /** Notes a key that exists. It writes only if the entry may be missing, or may have to come nearer. */
  noteAlive(subject: Subject, sighting: Sighting): Promise<void> | undefined {
    if (this.setbacks.isPaused) return undefined;
    const member = memberOf(subject);
    const before = this.sightings.get(member);
    const { life, deadline } = sighting;
    const isKnown = before?.life === life;
    const hasLostTtl = isKnown && deadline === null && before.deadline !== null;
    const endsSooner = isKnown && (deadline ?? Infinity) < (before.deadline ?? Infinity);
    const isListed = isKnown && !hasLostTtl && !endsSooner;
    this.sightings.set(member, sighting, { noUpdateTTL: isListed });
    if (isListed) return undefined;
    const appointment = nextLook(deadline, this.index.now);
    return withinACall(this.write(subject, appointment, { replaces: hasLostTtl }));
  }

  /** Notes that nothing is left of a key, so that its entry goes soon. */
  noteGone(subject: Subject): Promise<void> {
    this.sightings.delete(memberOf(subject));
    return this.list(subject, { at: this.index.now + LINGER_MS, reason: 'gone' });
  }

  hasSeen(subject: Subject): boolean {
    return this.sightings.has(memberOf(subject));
  }

  /** As `write`, for use within an application's call: it waits no longer than LISTING_WAIT_MS. */
  list(subject: Subject, appointment: Appointment, replaces = false): Promise<void> {
    return withinACall(this.write(subject, appointment, { replaces }));
  }

  /** Writes an entry, and resolves to its list if that worked. With `replaces`, it overrides even an entry that is due sooner. */
  async write(
    subject: Subject,
    appointment: Appointment,
    { replaces }: { replaces: boolean },
  ): Promise<Bytes | undefined> {
    if (this.isOff) return undefined;
    const member = memberOf(subject);
    this.unwritten.delete(member);
    try {
      return await this.index.put(subject, appointment, replaces);
    } catch (error) {
      if (isTransient(error) && this.unwritten.size < MOST_REMEMBERED) {
        this.unwritten.set(member, () => this.write(subject, appointment, { replaces }));
      }
      this.setbacks.note(error);
      // A user who makes keys but may not list them leaves garbage, and is warned. One who only reads does no harm.
      if (replaces && isDenial(error)) this.setbacks.warn(error);
      return undefined;
    }
  }

  retryUnwritten(): void {
    for (const write of [...this.unwritten.values()]) void write();
  }
}

/** Waits for `listing`, but no longer than a call can afford to. */
export function withinACall(listing: Promise<unknown>): Promise<void> {
  return atMost(LISTING_WAIT_MS, listing);
}
