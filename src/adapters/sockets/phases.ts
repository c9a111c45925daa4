// Each turn of the event loop has three phases: every socket is read, then all that came is worked on, and then all is
// written. The same code then runs many times in a row, without a system call in between to cool the processor's
// caches. And a burst of writes wakes a peer once, which costs more than a write does.

export interface Worker {
  /** Works on the input that it has put aside. */
  work(): void;
}

export interface Flusher {
  flush(): void;
}

let workers: Worker[] = [];
let flushers: Flusher[] = [];
let isFlushDue = false;

function workAll(): void {
  const due = workers;
  workers = [];
  for (const worker of due) worker.work();
}

function flushAll(): void {
  const due = flushers;
  flushers = [];
  isFlushDue = false;
  for (const flusher of due) flusher.flush();
}

export function workSoon(worker: Worker): void {
  if (workers.length === 0) {
    setImmediate(workAll);
    // It is a step of its own, so that the promises which the work settles come before it.
    setImmediate(flushAll);
    isFlushDue = true;
  }
  workers.push(worker);
}

export function flushSoon(flusher: Flusher): void {
  if (!isFlushDue) setImmediate(flushAll);
  isFlushDue = true;
  flushers.push(flusher);
}
