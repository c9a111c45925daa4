import Denque from 'denque';
import type { Bytes } from '../../redis/bytes';
import { perClient } from '../../redis/client-state';
import { KeyQueue } from './key-queue';
import type { Task } from './task';
import { type Starter, Turn } from './turn';

/**
 * Keeps the calls of one connection in order. A call may take several round trips, and may be refused and repeated,
 * so the order in which commands are written is not enough. Each call gets a turn, and a turn only ever waits for
 * earlier ones, so no two can wait for each other.
 */
export class Scheduler implements Starter {
  private readonly queues = new Map<Bytes, KeyQueue<Turn>>();
  /** This queue is kept even while idle, since deleting and adding a Map's entry for each call on one key is slow. */
  private newestQueue: KeyQueue<Turn> | undefined;
  private turnsMade = 0;
  /** Turns that may be able to start. They are tried in a loop, so that a long queue does not make a deep stack. */
  private readonly toConsider = new Denque<Turn>();
  private isStarting = false;

  /** Whether a call on `key` is under way or waiting. */
  isBusy(key: Bytes): boolean {
    return this.queues.get(key)?.isIdle === false;
  }

  /** Gives a task its turn on `keys`, which are distinct. `order` may tell the turn what else to wait for. */
  run(task: Task, keys: readonly Bytes[], order?: (turn: Turn) => void): Turn {
    this.turnsMade++;
    const previousQueue = this.newestQueue;
    const queues = keys.map((key) => this.queueOf(key));
    const turn = new Turn(this, this.turnsMade, task, queues);
    order?.(turn);
    if (this.isStarting) {
      turn.joinQueues();
      this.toConsider.push(turn);
    } else {
      this.isStarting = true;
      try {
        if (!turn.startAtOnce()) turn.joinQueues();
      } finally {
        this.startConsidered();
      }
    }
    if (previousQueue) this.dropIfIdle(previousQueue);
    return turn;
  }

  /** Runs `step`, and starts none of the turns that it makes until it has made them all. */
  asOneBatch(step: () => void): void {
    const wasStarting = this.isStarting;
    this.isStarting = true;
    try {
      step();
    } finally {
      if (!wasStarting) this.startConsidered();
    }
  }

  consider(turn: Turn): void {
    this.toConsider.push(turn);
    if (!this.isStarting) this.startConsidered();
  }

  advance(queue: KeyQueue<Turn>): void {
    const { next } = queue;
    if (next) this.consider(next);
    else this.dropIfIdle(queue);
  }

  private startConsidered(): void {
    this.isStarting = true;
    try {
      while (!this.toConsider.isEmpty()) this.toConsider.shift()!.startIfFree();
    } finally {
      this.isStarting = false;
    }
  }

  private queueOf(key: Bytes): KeyQueue<Turn> {
    let queue = this.queues.get(key);
    if (!queue) {
      queue = new KeyQueue(key);
      this.queues.set(key, queue);
      this.newestQueue = queue;
    }
    return queue;
  }

  private dropIfIdle(queue: KeyQueue<Turn>): void {
    // A queue that was dropped earlier may have a successor by now.
    const isDue = queue !== this.newestQueue && queue.isIdle && this.queues.get(queue.key) === queue;
    if (isDue) this.queues.delete(queue.key);
  }
}

export const schedulerOf = perClient(() => new Scheduler());
