/* What has happened before what, among the waves of a cluster. No check reads it yet. */
#include "scheduler.h"

void release_to_mbarrier(Wave *wave, u32 mbarrier) {}
void release_copies_to_mbarrier(Wave *wave, u32 mbarrier) {}
void complete_mbarrier_phase(Wave *wave, u32 mbarrier) {}
void acquire_from_mbarrier(Wave *wave, u32 mbarrier) {}
void hold_registers(Wave *wave, Range rows) {}
OP(commit_group, "", "") {}
OP(wait_groups, "", "1") {}
